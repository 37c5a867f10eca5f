// What the programs share that run both on xroce and on Linux's Soft-RoCE.

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): it is libc's own switch

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) check((condition) != 0, #condition, __FILE__, __LINE__)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum { DEPTH = 32, PATIENCE_MS = 60000 };
enum {
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC
};

struct test_case {
	const char *name;
	void (*run)(void);
};

// Both ends of a connection within this process. Each has one CQ.
struct pair {
	struct rdma_cm_id *client, *server;
};

static const char *step = "setting up";
static struct sockaddr_in address = {.sin_family = AF_INET};
static struct rdma_event_channel *client_events, *server_events;
static struct ibv_context *context;
static struct ibv_pd *pd;
static int is_xroce;

static inline void check(int holds, const char *text, const char *file, int line)
{
	if (!holds) {
		printf("%s: %s:%d: %s (errno %d)\n", step, file, line, text, errno);
		exit(1);
	}
}

static inline int is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

static inline void set_up(const char *host)
{
	struct ibv_context **devices = rdma_get_devices(NULL);
	CHECK(devices && inet_pton(AF_INET, host, &address.sin_addr) == 1);
	address.sin_port = htons(7471);
	context = devices[0];
	is_xroce = !strcmp(ibv_get_device_name(context->device), "xroce0");
	CHECK((pd = ibv_alloc_pd(context)));
	CHECK((client_events = rdma_create_event_channel()) && (server_events = rdma_create_event_channel()));
}

static inline void start_listening(void)
{
	struct rdma_cm_id *listener = NULL;
	CHECK(!rdma_create_id(server_events, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 0));
}

// Takes the next event, which must be of this type, and returns its id.
static inline struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = NULL;
	CHECK(is_readable(channel->fd, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
	if (event->event != type)
		printf("%s with status %d, not %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
	CHECK(event->event == type);
	struct rdma_cm_id *id = event->id;
	CHECK(!rdma_ack_cm_event(event));
	return id;
}

// An id that is ready to connect to `address`.
static inline struct rdma_cm_id *resolved_id(void)
{
	struct rdma_cm_id *id = NULL;
	CHECK(!rdma_create_id(client_events, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, PATIENCE_MS));
	CHECK(!rdma_resolve_route(expect(client_events, RDMA_CM_EVENT_ADDR_RESOLVED), PATIENCE_MS));
	return expect(client_events, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static inline struct ibv_cq *new_cq(void)
{
	struct ibv_cq *cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0);
	CHECK(cq);
	return cq;
}

static inline struct ibv_qp_init_attr qp_wishes(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 1, 1, 0}, .sq_sig_all = 1};
}

static inline void add_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr wishes = qp_wishes(cq);
	CHECK(!rdma_create_qp(id, pd, &wishes));
}

static inline struct rdma_conn_param depths(uint8_t responder_resources, uint8_t initiator_depth)
{
	return (struct rdma_conn_param){.responder_resources = responder_resources,
		.initiator_depth = initiator_depth, .retry_count = 7, .rnr_retry_count = 7};
}

static inline struct pair connect_pair(struct rdma_conn_param request, struct rdma_conn_param reply)
{
	struct pair pair = {.client = resolved_id()};
	add_qp(pair.client, new_cq());
	CHECK(!rdma_connect(pair.client, &request));
	pair.server = expect(server_events, RDMA_CM_EVENT_CONNECT_REQUEST);
	add_qp(pair.server, new_cq());
	CHECK(!rdma_accept(pair.server, &reply));
	expect(client_events, RDMA_CM_EVENT_ESTABLISHED);
	expect(server_events, RDMA_CM_EVENT_ESTABLISHED);
	return pair;
}

static inline struct ibv_mr *register_memory(void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, ALL_RIGHTS);
	CHECK(mr);
	return mr;
}

// Maps blank memory at `place`, over whatever is there, or anywhere if that is null.
static inline char *map_at(void *place, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED : 0);
	void *memory = mmap(place, size, PROT_READ | PROT_WRITE, flags, -1, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

// `length` bytes at `offset` of a region. Its key serves for peers too.
static inline struct ibv_sge part(const struct ibv_mr *mr, size_t offset, uint32_t length)
{
	CHECK(mr->lkey == mr->rkey);
	return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

static inline void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
	struct ibv_send_wr *bad, request = {.sg_list = &local, .num_sge = 1, .opcode = opcode};
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		local.length = 8;
		request.wr.atomic.remote_addr = remote.addr;
		request.wr.atomic.rkey = remote.lkey;
		request.wr.atomic.compare_add = 1;
	} else {
		request.wr.rdma.remote_addr = remote.addr;
		request.wr.rdma.rkey = remote.lkey;
	}
	CHECK(!ibv_post_send(qp, &request, &bad));
}

static inline void post_receive(struct ibv_qp *qp, struct ibv_sge buffer)
{
	struct ibv_recv_wr *bad, request = {.sg_list = &buffer, .num_sge = 1};
	CHECK(!ibv_post_recv(qp, &request, &bad));
}

static inline enum ibv_wc_status next_status(struct ibv_qp *qp)
{
	struct ibv_wc done;
	time_t end = time(NULL) + PATIENCE_MS / 1000;
	int count;
	while (!(count = ibv_poll_cq(qp->send_cq, 1, &done)))
		CHECK(time(NULL) < end);
	CHECK(count == 1);
	return done.status;
}

// Runs the cases that the arguments name, or all of them if there are none.
static inline void run_cases(const struct test_case *cases, size_t count, char **names)
{
	for (size_t nth = 0; nth < count; nth++) {
		int is_wanted = !*names;
		for (char **name = names; *name; name++)
			is_wanted |= !strcmp(*name, cases[nth].name);
		if (is_wanted) {
			step = cases[nth].name;
			cases[nth].run();
			printf("%s passed\n", cases[nth].name);
			fflush(stdout);
		}
	}
}
