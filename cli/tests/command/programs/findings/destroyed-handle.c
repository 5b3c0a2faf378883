/* Posts to a queue pair that it has destroyed. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    CHECK(!ibv_destroy_qp(pair.to.qp));
    if (is_fixed(argc, argv))
        pair.to.qp = NULL;
    if (pair.to.qp)
        post_receive(&pair.to, SIZE);
    pair.to.qp = NULL;
    close_pair(&pair);
}
