// Writes down where its inputs lie in the card's memory, which MLX does not tell.

#define DECLARE(n) const void* array##n,
#define WRITE(n) addresses[n] = array##n;

extern "C" __global__ void KERNEL(EACH_ARRAY(DECLARE) const void** addresses) { EACH_ARRAY(WRITE) }
