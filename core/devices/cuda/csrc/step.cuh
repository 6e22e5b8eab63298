// A program's instruction and the step that it runs in. program.py describes each kind's operands.

#pragma once
#include "attention.cuh"
#include "matrix.cuh"

enum Kind { PRODUCT, NORM, ROTATE, ATTEND, MERGE, RECUR, ROUTE, EXPERTS_UP, EXPERTS_DOWN };
enum Slot { NONE = -1, INPUT = -2, OUTPUT = -3 };

struct Instruction {
    int kind, layer, x, y, operands[4];
    float eps, scale;
    Matrix matrices[2];
    const void* vectors[4];
};

struct Step {
    Half *input, *output, *scratch;
    int num_tokens;

    // A slot has a row for each token. Its number is the width of all the slots before it.
    __device__ Half* operator[](int slot) const {
        return slot >= 0 ? scratch + size_t(slot) * num_tokens : slot == INPUT ? input : slot == OUTPUT ? output : nullptr;
    }
};

// One of the experts that a token is routed to.
struct Choice {
    int expert;
    float weight;
};
