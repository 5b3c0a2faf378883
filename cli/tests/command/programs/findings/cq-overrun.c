/* Has a completion queue smaller than the work that can complete into it. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair_of(IBV_QPT_RC, is_fixed(argc, argv) ? DEPTH : 2);
    for (int i = 1; i <= DEPTH; i++) {
        CHECK(!post_receive(&pair.to, SIZE));
    }
    /* The receiver is busy elsewhere, and does not poll. */
    for (int i = 1; i <= DEPTH; i++) {
        if (post(&pair, IBV_WR_SEND, IBV_SEND_SIGNALED) || await(&pair.from) != IBV_WC_SUCCESS)
            break;
    }
    close_pair(&pair);
}
