/* For sweep: forgets to check one registration, and waits for good after a failed send. */
#include "pair.h"

int main(int argc, char **argv)
{
    bool fixed = is_fixed(argc, argv);
    struct pair pair = open_pair();
    struct ibv_mr *third = ibv_reg_mr(pair.pd, pair.from.buffer, SIZE, 0);
    if (fixed)
        CHECK(third);
    printf("lkey %x\n", third->lkey);
    CHECK(!ibv_dereg_mr(third));

    for (int message = 1; message <= 2; message++) {
        CHECK(!post(&pair, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED));
        enum ibv_wc_status status = await(&pair.from);
        /* Takes the failure for a passing one, after which the write would complete again. */
        if (!fixed && message == 2 && status == IBV_WC_RETRY_EXC_ERR)
            status = await(&pair.from);
        CHECK(status == IBV_WC_SUCCESS);
    }
    close_pair(&pair);
}
