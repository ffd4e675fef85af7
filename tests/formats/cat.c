/* The only program of the recorded image. It needs no C library, so the archive stays small. */

static long call(long number, long descriptor, char *bytes, long length) {
  __asm__ volatile("syscall" : "+a"(number) : "D"(descriptor), "S"(bytes), "d"(length) : "rcx", "r11", "memory");
  return number;
}

void _start(void) {
  enum { READ = 0, WRITE = 1, EXIT = 60 };
  char byte;
  while (call(READ, 0, &byte, 1) == 1) call(WRITE, 1, &byte, 1);
  call(EXIT, 0, 0, 0);
}
