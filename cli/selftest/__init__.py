"""`omlx doctor --self-test`: runs tiny models on the real device, and checks that equivalent runs agree."""
