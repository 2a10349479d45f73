/* The two kernel routines that report a failure by raising an exception. Rust cannot catch one, and
   none may cross a Rust frame. Each function gives zero, or the exception's status. */

__declspec(dllimport) void MmProbeAndLockPages(void *Mdl, char Mode, int Operation);
__declspec(dllimport) void *MmMapLockedPagesSpecifyCache(void *Mdl, char Mode, int Cache, void *Address,
                                                         unsigned long BugCheck, unsigned long Priority);
unsigned long __cdecl _exception_code(void);

enum { EXCEPTION_EXECUTE_HANDLER = 1 };

long RibsTryProbeAndLock(void *Mdl, char Mode, int Operation) {
    __try {
        MmProbeAndLockPages(Mdl, Mode, Operation);
    } __except (EXCEPTION_EXECUTE_HANDLER) {
        return (long)_exception_code();
    }
    return 0;
}

long RibsTryMap(void *Mdl, char Mode, int Cache, unsigned long Priority, void **Address) {
    __try {
        *Address = MmMapLockedPagesSpecifyCache(Mdl, Mode, Cache, 0, 0, Priority);
    } __except (EXCEPTION_EXECUTE_HANDLER) {
        return (long)_exception_code();
    }
    return 0;
}
