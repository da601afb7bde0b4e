/* Wine 8 lacks bcryptprimitives.dll, whose one function every wheel that is written in Rust imports. */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T bytes) { return RtlGenRandom(data, (ULONG)bytes); }
