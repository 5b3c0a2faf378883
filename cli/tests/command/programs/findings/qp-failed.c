/* Writes with a key that the peer has replaced, which fails the peer's queue pair too. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    struct ibv_mr *current, advertised = *pair.to.mr;
    CHECK(!ibv_dereg_mr(pair.to.mr));
    CHECK(current = ibv_reg_mr(pair.pd, pair.to.buffer, SIZE,
                               IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    pair.to.mr = is_fixed(argc, argv) ? current : &advertised;
    CHECK(!post(&pair, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED));
    await(&pair.from);
    pair.to.mr = current;
    close_pair(&pair);
}
