/* Posts a receive that is shorter than the message. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    CHECK(!post_receive(&pair.to, is_fixed(argc, argv) ? SIZE : SIZE / 2));
    CHECK(!post(&pair, IBV_WR_SEND, IBV_SEND_SIGNALED));
    await(&pair.from);
    await(&pair.to);
    close_pair(&pair);
}
