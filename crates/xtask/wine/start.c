// The part of Microsoft's C runtime that is linked into each program, and so is not among Wine's
// libraries: the entry point, and the tables that the loader reads.

#pragma comment(lib, "ucrtbase")

// The linker sorts the sections of a group by name, so two of these enclose all the others.
#define MARK(place) __attribute__((section(place), used))

typedef void (*Call)(void);
MARK(".CRT$XCA") static const Call first_constructor = 0;
MARK(".CRT$XCZ") static const Call last_constructor = 0;
MARK(".CRT$XLA") static const Call before_thread_callbacks = 0;
MARK(".CRT$XLZ") static const Call after_thread_callbacks = 0;
MARK(".tls") static char first_thread_local;
MARK(".tls$ZZZ") static char last_thread_local;

unsigned _tls_index;
// An IMAGE_TLS_DIRECTORY64.
const void* const _tls_used[5] = {&first_thread_local, &last_thread_local, &_tls_index, &before_thread_callbacks + 1};

// Code that has floats refers to the first, and a panic's type to the second. Neither is read.
int _fltused;
const void* const type_info_methods __asm__("??_7type_info@@6B@") = 0;

int main(int, char**);
void _initterm(const Call*, const Call*);
void exit(int);

void mainCRTStartup(void) {
    _initterm(&first_constructor, &last_constructor);
    // Rust asks the system for the arguments.
    exit(main(0, 0));
}

// Cargo also links one dependency as a library, which has no `main` and is never loaded.
#pragma comment(linker, "/alternatename:main=DllMainCRTStartup")
int DllMainCRTStartup(void) {
    return 1;
}
