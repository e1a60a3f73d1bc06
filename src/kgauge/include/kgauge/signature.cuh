// Describes a kernel's parameters as one integer each, so that a launch can check its arguments.
// Bits 2:0 kind, 5:3 pointee's kind, 6 pointee is writable, 15:7 pointee's size, 30:16 size.
#pragma once

namespace kg { namespace signature {

enum Kind { OTHER, BOOL, SIGNED, UNSIGNED, FLOAT, POINTER };

// Only numbers have their size recorded as pointees: anything else may be an incomplete type.
template <class T> struct Type { enum { kind = OTHER, size = 0 }; };
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<volatile T> : Type<T> {};
template <class T> struct Type<const volatile T> : Type<T> {};
#define KG_NUMBER(T, KIND) template <> struct Type<T> { enum { kind = KIND, size = sizeof(T) }; };
KG_NUMBER(bool, BOOL) KG_NUMBER(float, FLOAT) KG_NUMBER(double, FLOAT)
KG_NUMBER(char, SIGNED) KG_NUMBER(signed char, SIGNED) KG_NUMBER(unsigned char, UNSIGNED)
KG_NUMBER(short, SIGNED) KG_NUMBER(unsigned short, UNSIGNED) KG_NUMBER(int, SIGNED) KG_NUMBER(unsigned, UNSIGNED)
KG_NUMBER(long, SIGNED) KG_NUMBER(unsigned long, UNSIGNED)
KG_NUMBER(long long, SIGNED) KG_NUMBER(unsigned long long, UNSIGNED)
#undef KG_NUMBER

template <class T> struct Writable { enum { value = 1 }; };
template <class T> struct Writable<const T> { enum { value = 0 }; };

template <class T> struct Code {
  enum { value = (__is_enum(T) ? (int)SIGNED : (int)Type<T>::kind) | sizeof(T) << 16 };
};
template <class T> struct Code<T*> {
  enum { value = POINTER | Type<T>::kind << 3 | Writable<T>::value << 6 | Type<T>::size << 7 | sizeof(T*) << 16 };
};

template <int... Codes> struct List {};
template <class F> struct Of;
template <class... Parameters> struct Of<void (*)(Parameters...)> { typedef List<Code<Parameters>::value...> type; };

#ifndef KG_SIM
// NVRTC gives the mangled name of an instance of this kernel, and that name spells out the list.
template <class L> __global__ void carrier() {}
#endif

}}  // namespace kg::signature
