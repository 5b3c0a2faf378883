/* Asks for remote write access without local write access. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    int access = IBV_ACCESS_REMOTE_WRITE | (is_fixed(argc, argv) ? IBV_ACCESS_LOCAL_WRITE : 0);
    struct ibv_mr *mr = ibv_reg_mr(pair.pd, pair.to.buffer, SIZE, access);
    CHECK(!mr || !ibv_dereg_mr(mr));
    close_pair(&pair);
}
