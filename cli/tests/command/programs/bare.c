/* A program with no libc, and so no loader. All that it can do is stop. */
void _start(void)
{
	__builtin_trap();
}
