#pragma once
#include <sim_float16.h>

typedef KgSimFloat16<5, 10> __half, half;
typedef KgSimPair<__half> __half2, half2;
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __half2float(__half x) { return x; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
