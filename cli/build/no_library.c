/* Hides the RDMA libraries from the loader, through LD_AUDIT (see rtld-audit(7)), so that a
 * program fails just as it does where they are not installed. It uses no libc, of which the
 * loader would make a second copy for it. */

static int begins_with(const char *text, const char *prefix)
{
	while (*prefix && *text == *prefix)
		text++, prefix++;
	return !*prefix;
}

unsigned la_version(unsigned newest)
{
	return newest;
}

const char *la_objsearch(const char *path, void *cookie, unsigned flag)
{
	const char *file = path;

	(void)cookie;
	(void)flag;
	for (const char *at = path; *at; at++)
		if (*at == '/')
			file = at + 1;
	/* The search for a bare name goes on, and each place that it tries has no such file. */
	if (file != path && (begins_with(file, "libibverbs.so") || begins_with(file, "librdmacm.so")))
		return "";
	return path;
}
