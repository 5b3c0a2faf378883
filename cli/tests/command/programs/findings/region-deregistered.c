/* Deregisters a region while a send from it is still waiting for the receiver. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    CHECK(!post(&pair, IBV_WR_SEND, IBV_SEND_SIGNALED));
    if (is_fixed(argc, argv)) {
        CHECK(!post_receive(&pair.to, SIZE));
        await(&pair.from);
    }
    CHECK(!ibv_dereg_mr(pair.from.mr));
    pair.from.mr = NULL;
    close_pair(&pair);
}
