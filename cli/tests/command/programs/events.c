/* Channel and asynchronous descriptors behave as the kernel's do. */
#include "rig.h"

static void raise_event(struct rig *rig)
{
	CHECK(!ibv_req_notify_cq(rig->cq, 0));
	CHECK(!post_empty(rig, IBV_WR_RDMA_WRITE, 0));
}

static int get_event(struct rig *rig)
{
	struct ibv_cq *cq;
	void *context;
	int status = ibv_get_cq_event(rig->channel, &cq, &context);
	CHECK(status || (cq == rig->cq && context == rig));
	return status;
}

static int destroy_queues(struct rig *rig)
{
	return ibv_destroy_qp(rig->sender) || ibv_destroy_qp(rig->receiver) ||
	       ibv_destroy_cq(rig->cq);
}

static void a_channel_is_readable_only_while_it_holds_an_event(struct rig *rig)
{
	CHECK(!fcntl(rig->channel->fd, F_SETFL, O_NONBLOCK));
	CHECK(get_event(rig) == -1 && errno == EAGAIN);
	raise_event(rig);
	CHECK(is_readable(rig->channel->fd, -1));
	CHECK(!get_event(rig));
	CHECK(!is_readable(rig->channel->fd, 0));
}

static void destroying_a_queue_withdraws_its_unread_events(struct rig *rig)
{
	raise_event(rig);
	CHECK(is_readable(rig->channel->fd, -1));
	CHECK(ibv_destroy_comp_channel(rig->channel) == EBUSY);
	CHECK(!destroy_queues(rig));
	CHECK(!is_readable(rig->channel->fd, 0));
}

static _Atomic int acknowledged;

static void *acknowledge_late(void *rig)
{
	usleep(50000);
	acknowledged = 1;
	ibv_ack_cq_events(((struct rig *)rig)->cq, 1);
	return NULL;
}

static void destroying_a_queue_waits_for_acknowledgements(struct rig *rig)
{
	pthread_t thread;
	raise_event(rig);
	CHECK(!get_event(rig));
	CHECK(!pthread_create(&thread, NULL, acknowledge_late, rig));
	CHECK(!destroy_queues(rig) && acknowledged);
}

static _Atomic int signals, wait_ended, wait_errno;

static void count_signal(int number)
{
	(void)number;
	signals++;
}

static void *wait_for_event(void *rig)
{
	wait_errno = get_event(rig) ? errno : 0;
	wait_ended = 1;
	return NULL;
}

static pthread_t start_waiter(struct rig *rig, int signal_flags)
{
	pthread_t thread;
	struct sigaction action = { .sa_handler = count_signal, .sa_flags = signal_flags };
	CHECK(!sigaction(SIGUSR1, &action, NULL));
	CHECK(!pthread_create(&thread, NULL, wait_for_event, rig));
	return thread;
}

static void a_signal_interrupts_a_wait(struct rig *rig)
{
	for (pthread_t waiter = start_waiter(rig, 0); !wait_ended; usleep(1000))
		pthread_kill(waiter, SIGUSR1);
	CHECK(wait_errno == EINTR);
}

static void a_restarting_signal_does_not(struct rig *rig)
{
	pthread_t waiter = start_waiter(rig, SA_RESTART);
	for (; signals < 20 && !wait_ended; usleep(1000))
		pthread_kill(waiter, SIGUSR1);
	raise_event(rig);
	CHECK(!pthread_join(waiter, NULL) && wait_errno == 0);
}

static void *wait_for_async_event(void *rig)
{
	struct ibv_async_event event;
	ibv_get_async_event(((struct rig *)rig)->context, &event);
	return NULL;
}

static void waiting_threads_can_be_cancelled(struct rig *rig)
{
	void *(*waits[])(void *) = { wait_for_event, wait_for_async_event };
	for (int round = 0; round < 4; round++) {
		pthread_t thread;
		void *result;
		CHECK(!pthread_create(&thread, NULL, waits[round % 2], rig));
		usleep(round / 2 * 20000);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
	}
	raise_event(rig);
	CHECK(!get_event(rig));
}

static void an_async_event_names_its_object(struct rig *rig)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_srq *srq = ibv_create_srq(rig->pd, &init);
	struct ibv_recv_wr request = { 0 }, *bad;
	struct ibv_async_event event;
	CHECK(srq && !ibv_post_srq_recv(srq, &request, &bad));
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
	connect_pair(rig, srq);
	CHECK(!post_empty(rig, IBV_WR_SEND, 0));
	CHECK(is_readable(rig->context->async_fd, -1));
	CHECK(!ibv_get_async_event(rig->context, &event));
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
	ibv_ack_async_event(&event);
	CHECK(!ibv_destroy_qp(rig->receiver) && !ibv_destroy_srq(srq));
}

/* Polls, has a receive flushed, arms, and says whether that raised an event. */
static int arm_late(struct rig *rig, int send_meanwhile)
{
	struct ibv_qp_attr failed = { .qp_state = IBV_QPS_ERR };
	struct ibv_wc completion;
	receive_into(rig, 0);
	CHECK(!ibv_poll_cq(rig->cq, 1, &completion));
	CHECK(!ibv_modify_qp(rig->receiver, &failed, IBV_QP_STATE));
	CHECK(!ibv_modify_qp(rig->sender, &failed, IBV_QP_STATE));
	CHECK(!send_meanwhile || !post_empty(rig, IBV_WR_RDMA_WRITE, 0));
	CHECK(!ibv_req_notify_cq(rig->cq, 0));
	return is_readable(rig->channel->fd, 0);
}

static void a_completion_before_the_arming_raises_no_event(struct rig *rig)
{
	CHECK(!arm_late(rig, 0));
}

/* Not in strict mode. */
static void unless_the_program_had_just_found_none(struct rig *rig)
{
	CHECK(!arm_late(rig, 1));
	set_up(rig);
	CHECK(arm_late(rig, 0) || is_readable(rig->channel->fd, -1));
}

MAIN(CASE(a_completion_before_the_arming_raises_no_event),
     CASE(unless_the_program_had_just_found_none),
     CASE(a_channel_is_readable_only_while_it_holds_an_event),
     CASE(destroying_a_queue_withdraws_its_unread_events),
     CASE(destroying_a_queue_waits_for_acknowledgements),
     CASE(a_signal_interrupts_a_wait),
     CASE(a_restarting_signal_does_not),
     CASE(waiting_threads_can_be_cancelled),
     CASE(an_async_event_names_its_object))
