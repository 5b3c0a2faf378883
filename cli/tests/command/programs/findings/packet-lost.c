/* Sends on an unreliable connection before a receive is posted. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair_of(IBV_QPT_UC, 2 * DEPTH);
    if (is_fixed(argc, argv))
        CHECK(!post_receive(&pair.to, SIZE));
    CHECK(!post(&pair, IBV_WR_SEND, IBV_SEND_SIGNALED));
    await(&pair.from);

    /* Once a later write has landed, the send has met its fate. */
    pair.from.buffer[SIZE - 1] = 1;
    CHECK(!post(&pair, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED));
    await(&pair.from);
    while (!((volatile char *)pair.to.buffer)[SIZE - 1])
        ;
    close_pair(&pair);
}
