/* What the WDK's static libraries give every driver. */

/* The loader replaces this value, and finds it through the load configuration. */
unsigned long long __security_cookie = 0x2B992DDFA232;

const struct {
    unsigned int Size;
    char BeforeCookie[0x58 - 4];
    unsigned long long *SecurityCookie;
    char AfterCookie[0x140 - 0x60];
} _load_config_used = {.Size = sizeof _load_config_used, .SecurityCookie = &__security_cookie};

/* A kernel stack is committed whole, so there is nothing to probe. */
__attribute__((naked)) void __chkstk(void) { __asm__("ret"); }
