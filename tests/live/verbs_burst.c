// Makes many connections at once and ends them at once. Each end checks that it gets every event.
//
//   verbs_burst SERVER-ADDRESS COUNT serve|disconnect|exit|_exit|quick_exit|hang|abandon|outlast
//
// A client that abandons starts 4,000 more connections as it exits. Its server must be one that outlasts.

#include "verbs_common.h"

static void say(const char *text, int count)
{
	printf("%d %s\n", count, text);
	fflush(stdout);
}

static void add_small_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr wishes = qp_wishes(cq);
	wishes.cap.max_send_wr = wishes.cap.max_recv_wr = 1;
	CHECK(!rdma_create_qp(id, pd, &wishes));
}

// Takes the next event but for the ends of time waits, and returns its type.
static enum rdma_cm_event_type next_event(struct rdma_event_channel *channel, struct rdma_cm_id **id)
{
	enum rdma_cm_event_type type;
	do {
		struct rdma_cm_event *event = NULL;
		CHECK(is_readable(channel->fd, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
		type = event->event;
		*id = event->id;
		CHECK(!rdma_ack_cm_event(event));
	} while (type == RDMA_CM_EVENT_TIMEWAIT_EXIT);
	return type;
}

static void serve(int count)
{
	struct ibv_cq *cq = new_cq();
	struct rdma_conn_param reply = depths(1, 1);
	int requested = 0, established = 0, disconnected = 0;
	start_listening();
	say("may connect", count);
	while (disconnected < count) {
		struct rdma_cm_id *id;
		enum rdma_cm_event_type type = next_event(server_events, &id);
		step = rdma_event_str(type);
		if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
			requested++;
			add_small_qp(id, cq);
			CHECK(!rdma_accept(id, &reply));
		} else if (type == RDMA_CM_EVENT_ESTABLISHED) {
			established++;
		} else {
			CHECK(type == RDMA_CM_EVENT_DISCONNECTED && !rdma_disconnect(id));
			disconnected++;
			rdma_destroy_qp(id);
			CHECK(!rdma_destroy_id(id));
		}
	}
	CHECK(requested == count && established == count);
	say("came and went", count);
}

// Accepts only the first requests. Each later one must be taken back.
static void outlast(int count)
{
	struct ibv_cq *cq = new_cq();
	struct rdma_conn_param reply = depths(1, 1);
	int requested = 0, ended = 0, disconnected = 0;
	start_listening();
	say("may connect", count);
	while (disconnected < count || ended < requested) {
		struct rdma_cm_id *id;
		enum rdma_cm_event_type type = next_event(server_events, &id);
		if (type == RDMA_CM_EVENT_CONNECT_REQUEST && requested++ < count) {
			add_small_qp(id, cq);
			CHECK(!rdma_accept(id, &reply));
		}
		disconnected += type == RDMA_CM_EVENT_DISCONNECTED;
		ended += type == RDMA_CM_EVENT_DISCONNECTED || type == RDMA_CM_EVENT_REJECTED;
	}
	CHECK(requested > count);
	say("came and went", count);
}

static void start_connecting(struct rdma_cm_id **ids, int count)
{
	struct ibv_cq *cq = new_cq();
	struct rdma_conn_param request = depths(1, 1);
	for (int nth = 0; nth < count; nth++) {
		CHECK(!rdma_create_id(client_events, &ids[nth], NULL, RDMA_PS_TCP));
		CHECK(!rdma_resolve_addr(ids[nth], NULL, (struct sockaddr *)&address, PATIENCE_MS));
	}
	for (int nth = 0; nth < count; nth++)
		expect(client_events, RDMA_CM_EVENT_ADDR_RESOLVED);
	for (int nth = 0; nth < count; nth++)
		CHECK(!rdma_resolve_route(ids[nth], PATIENCE_MS));
	for (int nth = 0; nth < count; nth++)
		add_small_qp(expect(client_events, RDMA_CM_EVENT_ROUTE_RESOLVED), cq);
	for (int nth = 0; nth < count; nth++)
		CHECK(!rdma_connect(ids[nth], &request));
}

int main(int argument_count, char **arguments)
{
	static struct rdma_cm_id *ids[20000];
	CHECK(argument_count == 4);
	int count = (int)strtol(arguments[2], NULL, 10);
	const char *role = arguments[3];
	CHECK(count > 0 && count <= 20000);
	set_up(arguments[1]);
	if (!strcmp(role, "serve")) {
		serve(count);
		return 0;
	}
	if (!strcmp(role, "outlast")) {
		outlast(count);
		return 0;
	}
	start_connecting(ids, count);
	for (int nth = 0; nth < count; nth++)
		expect(client_events, RDMA_CM_EVENT_ESTABLISHED);
	say("established", count);
	if (!strcmp(role, "abandon"))
		start_connecting(ids, 4000);
	if (!strcmp(role, "_exit"))
		_exit(0);
	if (!strcmp(role, "quick_exit"))
		quick_exit(0);
	if (!strcmp(role, "hang"))
		pause();
	if (!strcmp(role, "disconnect")) {
		struct rdma_cm_id *id;
		for (int nth = 0; nth < count; nth++)
			CHECK(!rdma_disconnect(ids[nth]));
		for (int nth = 0; nth < count; nth++)
			CHECK(next_event(client_events, &id) == RDMA_CM_EVENT_DISCONNECTED);
	}
	return 0;
}
