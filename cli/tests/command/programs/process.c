/* Living in someone else's process: threads, fork, exec, signals, and the program's mistakes. */
#include "rig.h"
#include <dirent.h>
#include <sys/time.h>

enum { THREADS = 4, EACH = 500 };

static _Atomic int completed, seen[THREADS * EACH], next_thread;

static void *post_and_poll(void *argument)
{
	struct rig *rig = argument;
	int first = next_thread++ * EACH;
	for (int posted = 0; completed < THREADS * EACH; sched_yield()) {
		struct ibv_wc batch[4];
		if (posted < EACH) {
			int status = post_empty(rig, IBV_WR_RDMA_WRITE, first + posted);
			CHECK(!status || status == ENOMEM);
			posted += !status;
		}
		for (int i = ibv_poll_cq(rig->cq, 4, batch); i-- > 0; completed++)
			CHECK(batch[i].status == IBV_WC_SUCCESS && !seen[batch[i].wr_id]++);
	}
	return NULL;
}

static void many_threads_share_one_queue(struct rig *rig)
{
	pthread_t threads[THREADS];
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, post_and_poll, rig));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static int status_of(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child);
	return status;
}

static _Atomic int stop;

static void *keep_busy(void *rig)
{
	while (!stop)
		check_alive(rig);
	return NULL;
}

static void a_child_opens_afresh_while_its_parent_works(struct rig *rig)
{
	pthread_t busy;
	CHECK(!pthread_create(&busy, NULL, keep_busy, rig));
	for (int round = 0; round < 10; round++) {
		pid_t child = fork();
		if (!child) {
			struct rig own;
			set_up(&own);
			check_alive(&own);
			exit(0);
		}
		CHECK(status_of(child) == 0);
	}
	stop = 1;
	CHECK(!pthread_join(busy, NULL));
}

static void inherited_handles_give_errors(struct rig *rig)
{
	pid_t child = fork();
	if (!child) {
		struct ibv_wc completion;
		CHECK(post_empty(rig, IBV_WR_RDMA_WRITE, 0) == EINVAL);
		CHECK(ibv_poll_cq(rig->cq, 1, &completion) < 0);
		CHECK(ibv_destroy_qp(rig->sender) == EINVAL && ibv_dereg_mr(rig->mr) == EINVAL);
		CHECK(!ibv_alloc_pd(rig->context));
		CHECK(ibv_open_device(rig->context->device));
		exit(0);
	}
	CHECK(status_of(child) == 0);
	check_alive(rig);
}

static void destroyed_handles_give_errors(struct rig *rig)
{
	struct ibv_wc completion;
	CHECK(!ibv_destroy_qp(rig->sender));
	CHECK(post_empty(rig, IBV_WR_RDMA_WRITE, 0) == EINVAL);
	CHECK(ibv_destroy_qp(rig->sender) == EINVAL);
	CHECK(!ibv_dereg_mr(rig->mr) && ibv_dereg_mr(rig->mr) == EINVAL);
	CHECK(ibv_dealloc_pd(NULL) == EINVAL);
	CHECK(!ibv_close_device(rig->context));
	CHECK(ibv_poll_cq(rig->cq, 1, &completion) < 0 && !ibv_alloc_pd(rig->context));
}

static void another_contexts_objects_are_refused(struct rig *rig)
{
	struct ibv_qp_init_attr attr = { .send_cq = rig->cq, .recv_cq = rig->cq,
					 .qp_type = IBV_QPT_RC };
	CHECK(!ibv_create_qp(ibv_alloc_pd(open_first_device()), &attr) && errno == EINVAL);
}

static void a_killed_peer_is_retry_exceeded(struct rig *rig)
{
	int numbers[2];
	uint32_t peer;
	struct ibv_qp *survivor = make_qp(rig, NULL), *healthy = rig->sender;
	uint32_t survivor_number = survivor->qp_num;
	CHECK(!pipe(numbers));
	pid_t child = fork();
	if (!child) {
		set_up(rig);
		struct ibv_qp *qp = make_qp(rig, NULL);
		connect_qp(qp, survivor_number);
		CHECK(write(numbers[1], &qp->qp_num, sizeof peer) == sizeof peer);
		pause();
	}
	CHECK(read(numbers[0], &peer, sizeof peer) == sizeof peer);
	connect_qp(rig->sender = survivor, peer);
	check_alive(rig);
	CHECK(!kill(child, SIGKILL) && WIFSIGNALED(status_of(child)));
	CHECK(!post_empty(rig, IBV_WR_RDMA_WRITE, 0));
	CHECK(next_completion(rig).status == IBV_WC_RETRY_EXC_ERR);
	rig->sender = healthy;
	check_alive(rig);
}

static void exec_keeps_no_descriptor_and_can_start_again(struct rig *rig)
{
	DIR *descriptors = opendir("/proc/self/fd");
	for (struct dirent *entry; (entry = readdir(descriptors));)
		if (atoi(entry->d_name) > STDERR_FILENO)
			CHECK(fcntl(atoi(entry->d_name), F_GETFD) & FD_CLOEXEC);
	CHECK(!post_empty(rig, IBV_WR_RDMA_WRITE, 0));
	CHECK(!execl("/proc/self/exe", "again", "frequent_signals_do_no_harm", NULL));
}

static pthread_t main_thread;

static void check_thread(int number)
{
	(void)number;
	if (!pthread_equal(pthread_self(), main_thread))
		abort();
}

static void frequent_signals_do_no_harm(struct rig *rig)
{
	struct itimerval often = { { 0, 200 }, { 0, 200 } };
	main_thread = pthread_self();
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = check_thread }, NULL));
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	for (int round = 0; round < 300; round++)
		check_alive(rig);
}

static void unmapped_memory_gives_efault(struct rig *rig)
{
	size_t page = sysconf(_SC_PAGESIZE);
	char *memory = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(!munmap(memory + page, page));
	CHECK(!ibv_reg_mr(rig->pd, memory, 3 * page, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	CHECK(ibv_reg_mr(rig->pd, memory, page, IBV_ACCESS_LOCAL_WRITE));
}

MAIN(CASE(many_threads_share_one_queue),
     CASE(a_child_opens_afresh_while_its_parent_works),
     CASE(inherited_handles_give_errors),
     CASE(destroyed_handles_give_errors),
     CASE(another_contexts_objects_are_refused),
     CASE(a_killed_peer_is_retry_exceeded),
     CASE(exec_keeps_no_descriptor_and_can_start_again),
     CASE(frequent_signals_do_no_harm),
     CASE(unmapped_memory_gives_efault))
