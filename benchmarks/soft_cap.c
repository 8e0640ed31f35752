/* A stand-in for a library's hand-written kernel: limits each value smoothly to (-cap, cap). */
#include <math.h>

void soft_cap(const float *input, float *output, long count, float cap) {
    for (long i = 0; i < count; i++) output[i] = input[i] / (1.0f + fabsf(input[i]) / cap);
}
