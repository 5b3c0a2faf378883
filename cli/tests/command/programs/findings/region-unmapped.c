/* Keeps a registration, as a cache by address would, after unmapping its memory. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    if (!is_fixed(argc, argv))
        CHECK(!munmap(pair.from.buffer, SIZE));
    CHECK(!post(&pair, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED));
    await(&pair.from);
    close_pair(&pair);
}
