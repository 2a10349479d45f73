/* What Visual C++'s start-up library gives a program that is written in Rust. */

int main(int count, char **arguments);
__declspec(dllimport) __declspec(noreturn) void ExitProcess(unsigned int code);

/* Rust's standard library asks Windows for the command line itself. */
void mainCRTStartup(void) { ExitProcess((unsigned int)main(0, 0)); }

int _fltused;

/* The linker sorts a section's parts by the names after the dollar sign, so these enclose every
 * thread-local variable, and every function that runs as a thread starts or ends. */
__attribute__((section(".tls"))) char _tls_start;
__attribute__((section(".tls$ZZZ"))) char _tls_end;
__attribute__((section(".CRT$XLA"))) void (*const __xl_a)(void) = 0;
__attribute__((section(".CRT$XLZ"), used)) void (*const __xl_z)(void) = 0;
unsigned int _tls_index;

const struct {
    char *Start, *End;
    unsigned int *Index;
    void (*const *Callbacks)(void);
    unsigned int SizeOfZeroFill, Characteristics;
} _tls_used = {.Start = &_tls_start, .End = &_tls_end, .Index = &_tls_index, .Callbacks = &__xl_a + 1};

/* Exceptions' descriptions point to this table. Nothing calls through it. */
void *const type_info_vtable __asm__("??_7type_info@@6B@") = 0;

// IMAGE_LOAD_CONFIG_DIRECTORY64, into which the linker writes /DEPENDENTLOADFLAG.
_Alignas(8) const struct {
    unsigned size;
    unsigned char rest[0x114];
} _load_config_used = {sizeof _load_config_used};
