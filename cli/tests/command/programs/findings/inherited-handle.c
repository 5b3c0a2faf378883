/* Has a forked worker use the parent's queue pair. */
#include "pair.h"

#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    pid_t worker = fork();
    CHECK(worker >= 0);
    if (worker == 0) {
        if (is_fixed(argc, argv))
            pair = open_pair();
        post_receive(&pair.to, SIZE);
        _exit(0);
    }
    int status;
    CHECK(waitpid(worker, &status, 0) == worker && status == 0);
    close_pair(&pair);
}
