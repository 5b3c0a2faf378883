/* Takes a message's arrival to mean that its send slot is free, and never signals. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    for (int sent = 1; sent <= 4 * DEPTH; sent++) {
        bool signalled = is_fixed(argc, argv) && sent % DEPTH == 0;
        CHECK(!post_receive(&pair.to, SIZE));
        if (post(&pair, IBV_WR_SEND, signalled ? IBV_SEND_SIGNALED : 0))
            break;
        await(&pair.to);
        if (signalled)
            await(&pair.from);
    }
    close_pair(&pair);
}
