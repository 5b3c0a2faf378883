/* Connects before anyone listens. */
#include "pair.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

static struct rdma_cm_id *next_event(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    CHECK(!rdma_ack_cm_event(event));
    return id;
}

int main(int argc, char **argv)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *listener, *client;
    struct sockaddr_in address = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
    CHECK(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address));
    if (is_fixed(argc, argv))
        CHECK(!rdma_listen(listener, 1));

    CHECK(!rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&address, 2000));
    next_event(channel);
    CHECK(!rdma_resolve_route(client, 2000));
    next_event(channel);
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
    CHECK(!rdma_create_qp(client, NULL, &init));
    CHECK(!rdma_connect(client, NULL));

    /* The listener's request, or the client's rejection. */
    struct rdma_cm_id *server = next_event(channel);
    if (server != client) {
        init.send_cq = init.recv_cq = NULL;
        CHECK(!rdma_create_qp(server, NULL, &init));
        CHECK(!rdma_accept(server, NULL));
        next_event(channel);
        next_event(channel);
        rdma_destroy_qp(server);
        CHECK(!rdma_destroy_id(server));
    }
    rdma_destroy_qp(client);
    CHECK(!rdma_destroy_id(client) && !rdma_destroy_id(listener));
    rdma_destroy_event_channel(channel);
}
