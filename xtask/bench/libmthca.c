/*
 * Data-path cost of rdma-core's mthca provider, measured without an HCA.
 *
 * The installed libibverbs and libmthca run unmodified. This program stands
 * in for the kernel (it answers the uverbs commands) and for a mem-free
 * InfiniHost III (it checks WQEs and doorbells, and writes CQEs). `cargo xtask
 * bench` builds it and supplies the sysfs tree that describes the device.
 *
 *   libmthca count   under callgrind: one profile dump per table row
 *   libmthca time    natively: operation, batch, nanoseconds
 *
 * Rings and doorbells are ordinary cached memory, so the times leave out the
 * uncached MMIO write and the cache misses that DMA causes on real hardware.
 *
 * Debian builds libmthca with two memcheck annotations per CQE. They make up
 * 22 of the instructions counted for each completion (30 outside valgrind).
 */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mthca-abi.h>
#include <valgrind/callgrind.h>

#define CHECK(cond)                                                            \
	do {                                                                   \
		if (!(cond)) {                                                 \
			fprintf(stderr, "%s:%d: check failed: %s\n", __FILE__, \
				__LINE__, #cond);                              \
			exit(1);                                               \
		}                                                              \
	} while (0)

enum {
	DEPTH = 256, /* entries in every work queue and in the CQ */
	BURST = 64,  /* work requests between two clock readings */
	WARMUP_BURSTS = 16,
	COUNT_BURSTS = 64, /* whole laps of the rings, so wraps are averaged in */
	TIME_BURSTS = 101,
	TIME_PASSES = 400,
	MAX_OBJECTS = 16,
	PAGE = 4096,
};

/* Arbitrary values that must reappear in the WQEs and completions. */
enum { PEER_LID = 7, PEER_QPN = 0x1234, PEER_QKEY = 0x5678, PEER_RKEY = 0x9abc };
#define PEER_ADDR 0x1122334455660000ull

/* Hardware formats. Every field is big-endian. */
enum {
	RECV_STRIDE = 64,
	RC_SEND_STRIDE = 64,
	UD_SEND_STRIDE = 128,
	CQE_SIZE = 32,
	CQE_OWNER_BYTE = 31,
	CQE_OWNED_BY_HW = 0x80,
	UAR_SEND_DOORBELL = 0x10,
	UAR_CQ_DOORBELL = 0x20,
	WQE_RDMA_WRITE = 0x08,
	WQE_SEND = 0x0a,
	WQE_SIGNALLED = 0x08,
	WIRE_SEND_ONLY = 0x04,
};

static uint32_t get32(const uint8_t *p)
{
	uint32_t v;

	memcpy(&v, p, sizeof v);
	return be32toh(v);
}

static uint64_t get64(const uint8_t *p)
{
	return (uint64_t)get32(p) << 32 | get32(p + 4);
}

static void put32(uint8_t *p, uint32_t v)
{
	v = htobe32(v);
	memcpy(p, &v, sizeof v);
}

/* ---- The kernel: uverbs commands ---------------------------------------- */

struct hw_queue {
	uint8_t *db;     /* doorbell record */
	uint32_t offset; /* of the ring in the QP's buffer */
	uint32_t stride;
	uint32_t done;   /* WQEs consumed so far */
};

struct hw_qp {
	uint8_t *buf;
	uint32_t qpn;
	struct hw_queue sq, rq;
};

/* All objects share one handle space. An MR's keys are its handle. */
static struct {
	int fd;
	uint8_t *uar;
	uint32_t handles;
	uint8_t *mr[MAX_OBJECTS];
	struct hw_qp qp[MAX_OBJECTS];
	struct {
		uint8_t *buf, *ci_db, *arm_db;
		uint32_t cqn, produced;
	} cq;
} hw = { .fd = -1 };

static uint32_t new_handle(void)
{
	CHECK(hw.handles + 1 < MAX_OBJECTS);
	return ++hw.handles;
}

static uint8_t *db_record(uint64_t page, uint32_t index)
{
	return (uint8_t *)(uintptr_t)page + index * 8 % PAGE;
}

/* Commands that expect a reply begin with the address to write it to. */
static void *reply_buffer(const struct ib_uverbs_cmd_hdr *hdr)
{
	uint64_t addr;

	memcpy(&addr, hdr + 1, sizeof addr);
	return memset((void *)(uintptr_t)addr, 0, hdr->out_words * 4);
}

static bool uverbs_command(const struct ib_uverbs_cmd_hdr *hdr)
{
	const void *body = hdr + 1;

	switch (hdr->command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT: {
		struct ib_uverbs_get_context_resp *r = reply_buffer(hdr);
		struct mthca_alloc_ucontext_resp *drv = (void *)(r + 1);

		r->async_fd = dup(hw.fd);
		r->num_comp_vectors = 1;
		drv->qp_tab_size = 1 << 16;
		drv->uarc_size = 1 << 18;
		return true;
	}
	case IB_USER_VERBS_CMD_ALLOC_PD: {
		struct ib_uverbs_alloc_pd_resp *r = reply_buffer(hdr);
		struct mthca_alloc_pd_resp *drv = (void *)(r + 1);

		r->pd_handle = drv->pdn = new_handle();
		return true;
	}
	case IB_USER_VERBS_CMD_REG_MR: {
		const struct ib_uverbs_reg_mr *c = body;
		struct ib_uverbs_reg_mr_resp *r = reply_buffer(hdr);

		r->mr_handle = r->lkey = r->rkey = new_handle();
		hw.mr[r->lkey] = (uint8_t *)(uintptr_t)c->start;
		return true;
	}
	case IB_USER_VERBS_CMD_CREATE_CQ: {
		const struct ib_uverbs_create_cq *c = body;
		const struct mthca_create_cq *in = (const void *)(c + 1);
		struct ib_uverbs_create_cq_resp *r = reply_buffer(hdr);
		struct mthca_create_cq_resp *drv = (void *)(r + 1);

		CHECK(!hw.cq.buf && c->cqe == DEPTH - 1);
		r->cq_handle = drv->cqn = hw.cq.cqn = new_handle();
		r->cqe = c->cqe;
		hw.cq.buf = hw.mr[in->lkey];
		hw.cq.ci_db = db_record(in->set_db_page, in->set_db_index);
		hw.cq.arm_db = db_record(in->arm_db_page, in->arm_db_index);
		return true;
	}
	case IB_USER_VERBS_CMD_CREATE_QP: {
		const struct ib_uverbs_create_qp *c = body;
		const struct mthca_create_qp *in = (const void *)(c + 1);
		struct ib_uverbs_create_qp_resp *r = reply_buffer(hdr);
		bool ud = c->qp_type == IBV_QPT_UD;

		r->qp_handle = new_handle();
		r->qpn = 0x400 + r->qp_handle;
		r->max_send_wr = r->max_recv_wr = DEPTH;
		/*
		 * Like ib_mthca, report as many SGEs as fit in a WQE rather
		 * than the number asked for. It matters: with spare entries,
		 * post_recv also writes a list terminator.
		 */
		r->max_send_sge = ud ? 4 : 2;
		r->max_recv_sge = 3;
		hw.qp[r->qp_handle] = (struct hw_qp){
			.buf = hw.mr[in->lkey],
			.qpn = r->qpn,
			.rq.db = db_record(in->rq_db_page, in->rq_db_index),
			.rq.stride = RECV_STRIDE,
			.sq.db = db_record(in->sq_db_page, in->sq_db_index),
			.sq.offset = DEPTH * RECV_STRIDE,
			.sq.stride = ud ? UD_SEND_STRIDE : RC_SEND_STRIDE,
		};
		return true;
	}
	case IB_USER_VERBS_CMD_MODIFY_QP:
		return true;
	default:
		return false;
	}
}

/*
 * The definitions below take the place of libnl's and libc's for the whole
 * process. The device node becomes a one-page memfd: mapping it yields the
 * UAR, and its ioctls fail with ENOTTY, which makes libibverbs send every
 * command through write().
 */
static const char device_node[] = "/dev/infiniband/uverbs0";

/* Without netlink, libibverbs sees only the devices under $SYSFS_PATH. */
void *nl_socket_alloc(void)
{
	return NULL;
}

int stat(const char *path, struct stat *st)
{
	if (strcmp(path, device_node))
		return fstatat(AT_FDCWD, path, st, 0);
	*st = (struct stat){ .st_mode = S_IFCHR | 0666 };
	return 0;
}

int fstat(int fd, struct stat *st)
{
	if (fd == hw.fd)
		return stat(device_node, st);
	return fstatat(fd, "", st, AT_EMPTY_PATH);
}

int open(const char *path, int flags, ...)
{
	mode_t mode = 0;
	va_list ap;

	if (!strcmp(path, device_node)) {
		hw.fd = memfd_create("uverbs0", MFD_CLOEXEC);
		CHECK(hw.fd >= 0 && ftruncate(hw.fd, PAGE) == 0);
		hw.uar = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, hw.fd, 0);
		CHECK(hw.uar != MAP_FAILED);
		return hw.fd;
	}
	va_start(ap, flags);
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)
		mode = va_arg(ap, mode_t);
	va_end(ap);
	return openat(AT_FDCWD, path, flags, mode);
}

ssize_t write(int fd, const void *buf, size_t len)
{
	if (fd != hw.fd)
		return syscall(SYS_write, fd, buf, len);
	if (uverbs_command(buf))
		return len;
	errno = EOPNOTSUPP;
	return -1;
}

/* ---- The HCA: check what was posted, then complete it -------------------- */

static uint32_t wqe_offset(const struct hw_queue *q, uint32_t n)
{
	return q->offset + n % DEPTH * q->stride;
}

static void check_data_segment(const uint8_t *seg, const struct ibv_sge *sge)
{
	CHECK(get32(seg) == sge->length);
	CHECK(get32(seg + 4) == sge->lkey);
	CHECK(get64(seg + 8) == sge->addr);
}

static void hw_complete(const struct hw_qp *qp, struct hw_queue *q,
			uint8_t opcode, uint32_t length)
{
	uint8_t *cqe = hw.cq.buf + hw.cq.produced++ % DEPTH * CQE_SIZE;

	CHECK(cqe[CQE_OWNER_BYTE] == CQE_OWNED_BY_HW);
	put32(cqe, qp->qpn);
	put32(cqe + 8, PEER_QPN);
	put32(cqe + 12, PEER_LID);
	put32(cqe + 20, length);
	put32(cqe + 24, wqe_offset(q, q->done++));
	cqe[28] = opcode;
	cqe[29] = q == &qp->sq ? 0x80 : 0;
	cqe[CQE_OWNER_BYTE] = 0;
}

static void hw_run_sends(struct hw_qp *qp, const struct ibv_send_wr *wr,
			 uint32_t batch)
{
	struct hw_queue *sq = &qp->sq;
	bool ud = sq->stride == UD_SEND_STRIDE;
	bool rdma = wr->opcode == IBV_WR_RDMA_WRITE;
	uint32_t opcode = rdma ? WQE_RDMA_WRITE : WQE_SEND;
	uint32_t segments = ud ? 5 : rdma ? 3 : 2; /* of 16 bytes each */
	uint32_t head = sq->done + BURST;

	CHECK(get32(sq->db) == (head & 0xffff));
	CHECK(get32(hw.uar + UAR_SEND_DOORBELL) ==
	      (batch << 24 | ((head - batch) & 0xffff) << 8 | opcode));
	CHECK(get32(hw.uar + UAR_SEND_DOORBELL + 4) == (qp->qpn << 8 | segments));

	for (; sq->done != head; wr++) {
		/* A WQE's opcode and size are stored in its predecessor. */
		const uint8_t *prev = qp->buf + wqe_offset(sq, sq->done - 1);
		const uint8_t *wqe = qp->buf + wqe_offset(sq, sq->done);

		CHECK(get32(prev) == (wqe_offset(sq, sq->done) | opcode));
		CHECK((get32(prev + 4) & 0x3f) == segments);
		CHECK(get32(wqe + 8) & WQE_SIGNALLED);
		if (rdma) {
			CHECK(get64(wqe + 16) == wr->wr.rdma.remote_addr);
			CHECK(get32(wqe + 24) == PEER_RKEY);
		}
		if (ud) {
			CHECK((get32(wqe + 20) & 0xffff) == PEER_LID);
			CHECK(get32(wqe + 48) == PEER_QPN);
			CHECK(get32(wqe + 52) == PEER_QKEY);
		}
		check_data_segment(wqe + (segments - 1) * 16, wr->sg_list);
		hw_complete(qp, sq, opcode, wr->sg_list->length);
	}
}

static void hw_run_recvs(struct hw_qp *qp, const struct ibv_recv_wr *wr)
{
	struct hw_queue *rq = &qp->rq;
	uint32_t head = rq->done + BURST;

	CHECK(get32(rq->db) == (head & 0xffff));
	for (; rq->done != head; wr++) {
		check_data_segment(qp->buf + wqe_offset(rq, rq->done) + 16,
				   wr->sg_list);
		hw_complete(qp, rq, WIRE_SEND_ONLY, wr->sg_list->length);
	}
}

/* ---- The application ------------------------------------------------------ */

/*
 * Callgrind collects only inside these wrappers (--toggle-collect='verb_*').
 * Each is the inline dispatch from <infiniband/verbs.h> and nothing else.
 */
#define VERB __attribute__((noipa)) static int

VERB verb_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr,
		    struct ibv_send_wr **bad)
{
	return ibv_post_send(qp, wr, bad);
}

VERB verb_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr,
		    struct ibv_recv_wr **bad)
{
	return ibv_post_recv(qp, wr, bad);
}

VERB verb_poll_cq(struct ibv_cq *cq, int n, struct ibv_wc *wc)
{
	return ibv_poll_cq(cq, n, wc);
}

VERB verb_req_notify_cq(struct ibv_cq *cq)
{
	return ibv_req_notify_cq(cq, 0);
}

enum operation {
	RC_SEND,
	RC_WRITE,
	UD_SEND,
	RECV,
	POLL_SEND,
	POLL_RECV,
	POLL_EMPTY,
	NOTIFY,
	OPERATIONS
};

static const char *const operation_name[OPERATIONS] = {
	[RC_SEND] = "post_send_rc_send", [RC_WRITE] = "post_send_rc_write",
	[UD_SEND] = "post_send_ud_send", [RECV] = "post_recv",
	[POLL_SEND] = "poll_cq_send",    [POLL_RECV] = "poll_cq_recv",
	[POLL_EMPTY] = "poll_cq_empty",  [NOTIFY] = "req_notify_cq",
};

static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_qp *rc_qp, *ud_qp;
static struct ibv_ah *ah;
static uint8_t payload[PAGE];

static struct ibv_qp *create_qp(struct ibv_pd *pd, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = type,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1,
			 .max_recv_wr = DEPTH, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_qp_attr attr = { 0 };

	CHECK(qp);
	/* Path attributes are left out: only the kernel would read them. */
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		attr.qp_state = state;
		CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE) == 0);
	}
	return qp;
}

static void open_device(void)
{
	struct ibv_ah_attr path = { .dlid = PEER_LID, .port_num = 1 };
	struct ibv_device **devices;
	struct ibv_context *ctx;
	struct ibv_pd *pd;

	CHECK(getenv("SYSFS_PATH"));
	CHECK((devices = ibv_get_device_list(NULL)) && devices[0]);
	CHECK(strcmp(devices[0]->dev_name, "uverbs0") == 0);
	CHECK((ctx = ibv_open_device(devices[0])));
	CHECK((pd = ibv_alloc_pd(ctx)));
	CHECK((mr = ibv_reg_mr(pd, payload, PAGE, IBV_ACCESS_LOCAL_WRITE)));
	CHECK((cq = ibv_create_cq(ctx, DEPTH - 1, NULL, NULL, 0)));
	CHECK((ah = ibv_create_ah(pd, &path)));
	rc_qp = create_qp(pd, IBV_QPT_RC);
	ud_qp = create_qp(pd, IBV_QPT_UD);
}

static int64_t now_ns(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000ll + t.tv_nsec;
}

/*
 * Post BURST work requests in lists of `batch`, let the HCA complete them and
 * poll them back `batch` at a time. Returns the time taken by the half that
 * `op` names; the other half bypasses the wrappers and so is not counted.
 */
static int64_t traffic_burst(enum operation op, int batch)
{
	static struct ibv_send_wr send[BURST];
	static struct ibv_recv_wr recv[BURST];
	static struct ibv_sge sge[BURST];
	static struct ibv_wc wc[BURST];
	static uint64_t next_id;

	bool is_recv = op == RECV || op == POLL_RECV;
	bool is_poll = op == POLL_SEND || op == POLL_RECV;
	struct ibv_qp *qp = op == UD_SEND ? ud_qp : rc_qp;
	struct ibv_send_wr *bad_send;
	struct ibv_recv_wr *bad_recv;
	uint64_t first_id = next_id;
	int64_t start, post_ns, poll_ns;
	int failed = 0, polled = 0;

	/* Contents differ from lap to lap, so a stale WQE cannot pass. */
	for (int i = 0; i < BURST; i++) {
		uint64_t id = next_id++;
		bool last = (i + 1) % batch == 0;

		sge[i] = (struct ibv_sge){ (uintptr_t)payload + id % 2039,
					   1 + id % 61, mr->lkey };
		if (is_recv) {
			recv[i] = (struct ibv_recv_wr){
				id, last ? NULL : &recv[i + 1], &sge[i], 1
			};
			continue;
		}
		send[i] = (struct ibv_send_wr){
			.wr_id = id,
			.next = last ? NULL : &send[i + 1],
			.sg_list = &sge[i],
			.num_sge = 1,
			.opcode = op == RC_WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
		};
		if (op == RC_WRITE) {
			send[i].wr.rdma.remote_addr = PEER_ADDR + id;
			send[i].wr.rdma.rkey = PEER_RKEY;
		} else if (op == UD_SEND) {
			send[i].wr.ud.ah = ah;
			send[i].wr.ud.remote_qpn = PEER_QPN;
			send[i].wr.ud.remote_qkey = PEER_QKEY;
		}
	}

	start = now_ns();
	if (is_recv)
		for (int i = 0; i < BURST; i += batch)
			failed |= is_poll ? ibv_post_recv(qp, &recv[i], &bad_recv)
					  : verb_post_recv(qp, &recv[i], &bad_recv);
	else
		for (int i = 0; i < BURST; i += batch)
			failed |= is_poll ? ibv_post_send(qp, &send[i], &bad_send)
					  : verb_post_send(qp, &send[i], &bad_send);
	post_ns = now_ns() - start;
	CHECK(!failed);

	if (is_recv)
		hw_run_recvs(&hw.qp[qp->handle], recv);
	else
		hw_run_sends(&hw.qp[qp->handle], send, batch);

	start = now_ns();
	for (int i = 0; i < BURST; i += batch)
		polled += is_poll ? verb_poll_cq(cq, batch, &wc[i])
				  : ibv_poll_cq(cq, batch, &wc[i]);
	poll_ns = now_ns() - start;

	CHECK(polled == BURST && get32(hw.cq.ci_db) == hw.cq.produced);
	for (int i = 0; i < BURST; i++) {
		CHECK(wc[i].wr_id == first_id + i);
		CHECK(wc[i].status == IBV_WC_SUCCESS && wc[i].qp_num == qp->qp_num);
		CHECK(wc[i].opcode == (is_recv	      ? IBV_WC_RECV :
				       op == RC_WRITE ? IBV_WC_RDMA_WRITE :
							IBV_WC_SEND));
		CHECK(!is_recv ||
		      (wc[i].byte_len == sge[i].length && wc[i].slid == PEER_LID));
	}
	return is_poll ? poll_ns : post_ns;
}

/* BURST calls on an empty CQ. Here `batch` is only the room given to a poll. */
static int64_t idle_burst(enum operation op, int batch)
{
	struct ibv_wc wc[BURST];
	int64_t start = now_ns(), ns;
	int result = 0;

	for (int i = 0; i < BURST; i++)
		result |= op == NOTIFY ? verb_req_notify_cq(cq)
				       : verb_poll_cq(cq, batch, wc);
	ns = now_ns() - start;

	CHECK(result == 0);
	if (op == NOTIFY) {
		CHECK(get32(hw.cq.arm_db) == hw.cq.produced);
		CHECK((get32(hw.uar + UAR_CQ_DOORBELL) & 0xffffff) == hw.cq.cqn);
		CHECK(get32(hw.uar + UAR_CQ_DOORBELL + 4) == hw.cq.produced);
	}
	return ns;
}

static int64_t burst(enum operation op, int batch)
{
	if (op == POLL_EMPTY || op == NOTIFY)
		return idle_burst(op, batch);
	return traffic_burst(op, batch);
}

static int compare_ns(const void *a, const void *b)
{
	int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;

	return (x > y) - (x < y);
}

static int64_t median(int64_t *v, size_t n)
{
	qsort(v, n, sizeof *v, compare_ns);
	return v[n / 2];
}

static const struct row {
	enum operation op;
	int batch;
} rows[] = {
	{ RC_SEND, 1 },    { RC_SEND, 16 },    { RC_WRITE, 1 },  { RC_WRITE, 16 },
	{ UD_SEND, 1 },    { UD_SEND, 16 },    { RECV, 1 },      { RECV, 16 },
	{ POLL_SEND, 1 },  { POLL_SEND, 16 },  { POLL_RECV, 1 }, { POLL_RECV, 16 },
	{ POLL_EMPTY, 1 }, { POLL_EMPTY, 16 }, { NOTIFY, 1 }, /* no batched form */
};
enum { ROWS = sizeof rows / sizeof *rows };

static void run_bursts(const struct row *row, int n)
{
	while (n--)
		burst(row->op, row->batch);
}

/* Each dump's label carries the divisor that the xtask applies to its total. */
static void count_rows(void)
{
	char label[64];

	for (const struct row *row = rows; row < rows + ROWS; row++) {
		snprintf(label, sizeof label, "%s %d %d", operation_name[row->op],
			 row->batch, COUNT_BURSTS * BURST);
		run_bursts(row, WARMUP_BURSTS);
		CALLGRIND_ZERO_STATS;
		run_bursts(row, COUNT_BURSTS);
		CALLGRIND_DUMP_STATS_AT(label);
	}
}

/* The median burst, less the median cost of reading the clock. */
static int64_t median_burst_ns(const struct row *row)
{
	int64_t work[TIME_BURSTS], idle[TIME_BURSTS];

	run_bursts(row, WARMUP_BURSTS);
	for (int i = 0; i < TIME_BURSTS; i++) {
		int64_t start = now_ns();

		idle[i] = now_ns() - start;
		work[i] = burst(row->op, row->batch);
	}
	return median(work, TIME_BURSTS) - median(idle, TIME_BURSTS);
}

/*
 * Rows take turns and each keeps its best pass, so that a busy spell on the
 * machine does not land on one row alone.
 */
static void time_rows(void)
{
	int64_t best[ROWS] = { 0 };

	for (int pass = 0; pass < TIME_PASSES; pass++) {
		for (int i = 0; i < ROWS; i++) {
			int64_t ns = median_burst_ns(&rows[i]);

			if (pass == 0 || ns < best[i])
				best[i] = ns;
		}
	}
	for (int i = 0; i < ROWS; i++)
		printf("%s\t%d\t%.1f\n", operation_name[rows[i].op],
		       rows[i].batch, (double)best[i] / BURST);
}

int main(int argc, char **argv)
{
	bool count = argc == 2 && !strcmp(argv[1], "count");

	if (!count && (argc != 2 || strcmp(argv[1], "time"))) {
		fprintf(stderr, "usage: %s count|time\n", argv[0]);
		return 2;
	}
	open_device();
	if (count)
		count_rows();
	else
		time_rows();
	return 0;
}
