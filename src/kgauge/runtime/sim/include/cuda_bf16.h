#pragma once
#include <sim_float16.h>

typedef KgSimFloat16<8, 7> __nv_bfloat16, nv_bfloat16;
typedef KgSimPair<__nv_bfloat16> __nv_bfloat162, nv_bfloat162;
inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) { return x; }
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
inline float2 __bfloat1622float2(__nv_bfloat162 pair) { return {pair.x, pair.y}; }
