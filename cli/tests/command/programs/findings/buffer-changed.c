/* Fills the buffer for the next message before the send has completed. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    CHECK(!post_receive(&pair.to, SIZE));
    strcpy(pair.from.buffer, "first");
    CHECK(!post(&pair, IBV_WR_SEND, IBV_SEND_SIGNALED));
    if (is_fixed(argc, argv)) {
        await(&pair.from);
        strcpy(pair.from.buffer, "second");
    } else {
        strcpy(pair.from.buffer, "second");
        await(&pair.from);
    }
    close_pair(&pair);
}
