// A program gives up memory that is still registered, in every way that it can.
//
// On Linux the region keeps its pinned pages, and every operation succeeds. On xroce an operation on
// a page that has gone fails. On both, whatever is at those addresses now is neither read nor written.
//
//   verbs_memory OWN-ADDRESS LIBRARY [CASE...]
//   verbs_memory hardened COMMAND...
//
// LIBRARY is a shared library whose array `bytes` has 4 MiB.

#include "verbs_common.h"

#include <dlfcn.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { SIZE = 1 << 20, HALF = SIZE / 2, MESSAGE = 10000 };
// The bytes of what was registered, of what has come in its place, and of the peer's own buffer.
enum { OLD = 0x11, NEW = 0x77, PEER = 0x55 };
enum operation { WRITE_TO, READ_FROM, ADD_TO, RECEIVE_INTO, SEND_FROM, READ_INTO, OPERATIONS };

#ifdef __SANITIZE_ADDRESS__
static const int is_sanitized = 1;
#else
static const int is_sanitized = 0;
#endif

static const char *library;
static struct ibv_mr *peer;
static struct pair pair;

static int is_all(const volatile char *bytes, size_t size, char value)
{
	size_t same = 0;
	while (same < size && bytes[same] == value)
		same++;
	return same == size;
}

// Runs an operation on the server's `target`. A connection that has failed is replaced.
static enum ibv_wc_status operate(enum operation operation, struct ibv_sge target)
{
	struct ibv_qp *client = pair.client->qp, *server = pair.server->qp;
	struct ibv_sge own = part(peer, 0, target.length);
	enum ibv_wc_status status;
	memset(peer->addr, PEER, MESSAGE);
	if (operation == RECEIVE_INTO) {
		post_receive(server, target);
		post(client, IBV_WR_SEND, own, own);
		status = next_status(server);
		CHECK(next_status(client) == (status ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS));
	} else if (operation == SEND_FROM || operation == READ_INTO) {
		post(server, operation == SEND_FROM ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, target, own);
		status = next_status(server);
	} else {
		static const enum ibv_wr_opcode opcodes[] = {
			IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};
		post(client, opcodes[operation], own, target);
		status = next_status(client);
	}
	CHECK(!memchr(peer->addr, NEW, MESSAGE));
	if (status)
		pair = connect_pair(depths(1, 1), depths(1, 1));
	return status;
}

static void expect_gone(enum operation operation, struct ibv_sge target)
{
	enum ibv_wc_status refusal = operation < RECEIVE_INTO ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR;
	enum ibv_wc_status status = operate(operation, target);
	if (status != (is_xroce ? refusal : IBV_WC_SUCCESS))
		printf("operation %d: %s\n", operation, ibv_wc_status_str(status));
	CHECK(status == (is_xroce ? refusal : IBV_WC_SUCCESS));
}

// Checks a region whose second half has gone. `successor` is what is there now, or null.
static void check_gone(struct ibv_mr *mr, char *successor)
{
	if (successor)
		memset(successor, NEW, HALF);
	for (enum operation operation = 0; operation < OPERATIONS; operation++)
		expect_gone(operation, part(mr, HALF + HALF / 2, MESSAGE));
	CHECK(!successor || is_all(successor, HALF, NEW));
}

// Checks that a part of a region still leads to the program's memory, both ways.
static void check_alive(struct ibv_mr *mr, size_t offset)
{
	char *memory = (char *)mr->addr + offset;
	memset(memory, OLD, MESSAGE);
	CHECK(!operate(READ_FROM, part(mr, offset, MESSAGE)) && is_all(peer->addr, MESSAGE, OLD));
	CHECK(!operate(WRITE_TO, part(mr, offset, MESSAGE)) && is_all(memory, MESSAGE, PEER));
}

// Checks a region that has lost only its second half, and deregisters it.
static void check_half_gone(struct ibv_mr *mr, char *successor)
{
	check_gone(mr, successor);
	check_alive(mr, HALF - MESSAGE);
	expect_gone(WRITE_TO, part(mr, HALF - MESSAGE + 1, MESSAGE));
	CHECK((!successor || is_all(successor, HALF, NEW)) && !ibv_dereg_mr(mr));
}

static struct ibv_mr *filled_region(void *memory)
{
	return register_memory(memset(memory, OLD, SIZE), SIZE);
}

static char *second_half(const struct ibv_mr *mr)
{
	return (char *)mr->addr + HALF;
}

// A system call by the program's own instruction, which no library can see.
static long own_call(long number, void *start, long length, long rights, long flags)
{
#ifdef __x86_64__
	register long fourth __asm__("r10") = flags, fifth __asm__("r8") = -1, sixth __asm__("r9") = 0;
	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(start), "S"(length), "d"(rights), "r"(fourth), "r"(fifth), "r"(sixth)
			 : "rcx", "r11", "memory");
	return number;
#else
	return syscall(number, start, length, rights, flags, -1, 0);
#endif
}

// Maps a successor in secret, so that only what came before can have told xroce.
static char *map_unseen(char *place)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	CHECK(own_call(SYS_mmap, place, HALF, PROT_READ | PROT_WRITE, flags) == (long)place);
	return place;
}

static char *map_file(int file, int sharing)
{
	CHECK(file >= 0 && !ftruncate(file, SIZE));
	char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, sharing, file, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

static char *attach_segment(void *place, size_t size)
{
	int segment = shmget(IPC_PRIVATE, size, 0600);
	char *memory = shmat(segment, place, place ? SHM_REMAP : 0);
	CHECK(memory != MAP_FAILED && !shmctl(segment, IPC_RMID, NULL));
	return memory;
}

static void unmapped(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	CHECK(!munmap(second_half(mr), HALF));
	check_half_gone(mr, NULL);

	mr = filled_region(map_at(NULL, SIZE));
	struct ibv_mr *twin = register_memory(mr->addr, SIZE);
	CHECK(!munmap(second_half(mr), HALF));
	check_half_gone(mr, map_unseen(second_half(mr)));
	// The new memory can be registered while an old region lingers.
	mr = register_memory(twin->addr, SIZE);
	check_alive(mr, HALF);
	CHECK(!is_xroce || !ibv_rereg_mr(twin, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_RIGHTS));
	check_half_gone(twin, second_half(twin));
	CHECK(!ibv_dereg_mr(mr));

	// MPI libraries replace munmap with a function that does this.
	mr = filled_region(map_file(memfd_create("region", 0), MAP_SHARED));
	CHECK(!syscall(SYS_munmap, second_half(mr), HALF));
	check_half_gone(mr, map_unseen(second_half(mr)));
}

static void mapped_over(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	check_half_gone(mr, map_at(second_half(mr), HALF));
	mr = filled_region(map_at(NULL, SIZE));
	check_half_gone(mr, mremap(map_at(NULL, HALF), HALF, HALF, MREMAP_MAYMOVE | MREMAP_FIXED, second_half(mr)));
	mr = filled_region(map_at(NULL, SIZE));
	check_half_gone(mr, attach_segment(second_half(mr), HALF));
}

static void remapped(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	CHECK(mremap(mr->addr, SIZE, HALF, 0) == mr->addr && mremap(mr->addr, HALF, SIZE, 0) == mr->addr);
	check_half_gone(mr, second_half(mr));
	mr = filled_region(map_at(NULL, SIZE));
	char *elsewhere = map_at(NULL, HALF);
	CHECK(mremap(second_half(mr), HALF, HALF, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
	check_half_gone(mr, map_unseen(second_half(mr)));
}

static char *page_after(char *place)
{
	return place + (-(uintptr_t)place & (getpagesize() - 1));
}

static void freed(void)
{
	// glibc gives so large a block a mapping of its own.
	char *block = malloc(64UL * SIZE);
	struct ibv_mr *mr = filled_region(page_after(block));
	free(block);
	check_gone(mr, map_unseen(second_half(mr)));
	CHECK(!ibv_dereg_mr(mr));

	// This one is in the heap. It keeps its pages when it is freed, as caches expect, until a trim.
	CHECK(mallopt(M_MMAP_THRESHOLD, 8 * SIZE) && mallopt(M_TRIM_THRESHOLD, 64 * SIZE));
	block = malloc(2UL * SIZE);
	mr = filled_region(page_after(block));
	uintptr_t first = (uintptr_t)block;
	free(block);
	block = malloc(2UL * SIZE);
	CHECK((uintptr_t)block == first);
	check_alive(mr, HALF);
	free(block);
	CHECK(malloc_trim(0));
	check_gone(mr, NULL);
	CHECK(!ibv_dereg_mr(mr));
}

// AddressSanitizer's allocator makes its own system calls. Its quarantine must be below 8 MiB.
static void freed_under_sanitizer(void)
{
	char *block = malloc(8UL * SIZE);
	struct ibv_mr *mr = filled_region(page_after(block));
	free(block);
	check_gone(mr, map_unseen(second_half(mr)));
	CHECK(!ibv_dereg_mr(mr));

	// A block takes no page of its neighbours' with it, whatever its size.
	for (size_t size = MESSAGE; size < SIZE / 4; size += size / 8) {
		char *blocks[] = {malloc(size), malloc(size), malloc(size)};
		mr = register_memory(blocks[1], size);
		free(blocks[0]);
		free(blocks[2]);
		check_alive(mr, 0);
		check_alive(mr, size - MESSAGE);
		CHECK(!ibv_dereg_mr(mr));
		free(blocks[1]);
	}
}

static void break_lowered(void)
{
	char *memory = page_after(sbrk(2L * SIZE));
	// Registering allocates, which must not move the break meanwhile.
	char *end = sbrk(0);
	struct ibv_mr *mr = filled_region(memory);
	CHECK(sbrk(0) == end && !brk(second_half(mr)) && sbrk(0) == second_half(mr));
	CHECK(own_call(SYS_brk, end, 0, 0, 0) == (long)end && !brk(end));
	check_half_gone(mr, second_half(mr));
}

static void ignore_event(void)
{
}

// UCX patches the same functions as xroce, for its registration cache. That lasts, so this comes last.
static void beside_ucx(void)
{
	enum { VM_UNMAPPED = 1 << 17 };
	void *ucx = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
	CHECK(ucx);
	int (*subscribe)(int, int, void (*)(void), void *) = dlsym(ucx, "ucm_set_event_handler");
	CHECK(subscribe && !subscribe(VM_UNMAPPED, 0, ignore_event, NULL));
	unmapped();
	break_lowered();
}

static void discarded(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	CHECK(!madvise(second_half(mr), HALF, MADV_DONTNEED) && is_all(second_half(mr), HALF, 0));
	check_half_gone(mr, second_half(mr));
	mr = filled_region(map_file(memfd_create("region", 0), MAP_SHARED));
	CHECK(!madvise(second_half(mr), HALF, MADV_REMOVE));
	check_half_gone(mr, second_half(mr));
}

static void detached(void)
{
	struct ibv_mr *mr = filled_region(attach_segment(NULL, SIZE));
	CHECK(!shmdt(mr->addr));
	check_gone(mr, map_unseen(second_half(mr)));
	CHECK(!ibv_dereg_mr(mr));
}

static void unloaded(void)
{
	void *handle = dlopen(library, RTLD_NOW);
	CHECK(handle);
	struct ibv_mr *mr = filled_region(page_after(dlsym(handle, "bytes")));
	CHECK(!dlclose(handle));
	check_gone(mr, map_unseen(second_half(mr)));
	CHECK(!ibv_dereg_mr(mr));
}

static void protected(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	CHECK(!mprotect(second_half(mr), HALF, PROT_NONE));
	check_gone(mr, NULL);
	CHECK(!mprotect(second_half(mr), HALF, PROT_READ));
	CHECK(!operate(READ_FROM, part(mr, HALF, MESSAGE)) && is_all(peer->addr, MESSAGE, OLD));
	expect_gone(WRITE_TO, part(mr, HALF, MESSAGE));
	CHECK(!mprotect(second_half(mr), HALF, PROT_READ | PROT_WRITE));
	check_alive(mr, HALF);
	CHECK(!ibv_dereg_mr(mr));
}

// These calls fail after they have done a part of their work.
static void partly_failed(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, 2UL * SIZE));
	char *memory = mr->addr;
	CHECK(!mprotect(memory, SIZE, PROT_NONE) && !munmap(memory + SIZE, SIZE));
	CHECK(mprotect(memory, 2UL * SIZE, PROT_READ | PROT_WRITE) && errno == ENOMEM);
	check_alive(mr, HALF);
	CHECK(!ibv_dereg_mr(mr));

	// A locked page stops the advice.
	mr = filled_region(map_at(NULL, SIZE));
	memory = mr->addr;
	CHECK(!mlock(second_half(mr), 1) && madvise(memory, SIZE, MADV_DONTNEED) && errno == EINVAL);
	CHECK(is_all(memory, HALF, 0) && is_all(second_half(mr), HALF, OLD));
	expect_gone(WRITE_TO, part(mr, HALF - MESSAGE, MESSAGE));
	CHECK(is_all(memory, HALF, 0));
	check_alive(mr, HALF);
	check_alive(mr, SIZE - MESSAGE);
	CHECK(!ibv_dereg_mr(mr));

	// A socket refuses to be mapped only once the kernel has cleared the place.
	int refuser = socket(AF_UNIX, SOCK_DGRAM, 0);
	mr = filled_region(map_at(NULL, SIZE));
	CHECK(mmap(second_half(mr), HALF, PROT_READ, MAP_PRIVATE | MAP_FIXED, refuser, 0) == MAP_FAILED);
	if (msync(second_half(mr), HALF, MS_ASYNC)) {
		check_half_gone(mr, map_unseen(second_half(mr)));
	} else {
		check_alive(mr, HALF);
		CHECK(!ibv_dereg_mr(mr));
	}
}

// Each operation meets a page of its own, since xroce remembers a page that has faulted.
static void check_faults(struct ibv_mr *mr)
{
	for (enum operation operation = 0; operation < OPERATIONS; operation++)
		expect_gone(operation, part(mr, HALF + (size_t)operation * (HALF / 8) + 8, MESSAGE));
	check_alive(mr, 0);
}

static void truncate_and_check(int sharing)
{
	int file = memfd_create("region", 0);
	struct ibv_mr *mr = filled_region(map_file(file, sharing));
	CHECK(!ftruncate(file, HALF));
	check_faults(mr);
	// The program's mapping is still one of the file.
	char last = NEW;
	CHECK(pwrite(file, &last, 1, HALF + 8) == 1 && second_half(mr)[8] == NEW && !ibv_dereg_mr(mr));
}

static void truncated(void)
{
	truncate_and_check(MAP_SHARED);
	truncate_and_check(MAP_PRIVATE);
}

static void by_own_instruction(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, SIZE));
	CHECK(!own_call(SYS_mprotect, second_half(mr), HALF, PROT_NONE, 0));
	check_faults(mr);
	CHECK(!mprotect(second_half(mr), HALF, PROT_READ) && (!is_xroce || is_all(second_half(mr), HALF, OLD)));
	CHECK(!ibv_dereg_mr(mr));

	mr = filled_region(map_at(NULL, SIZE));
	CHECK(!own_call(SYS_munmap, second_half(mr), HALF, 0, 0));
	check_faults(mr);
	CHECK(!ibv_dereg_mr(mr));

	mr = filled_region(map_at(NULL, SIZE));
	CHECK(!own_call(SYS_munmap, second_half(mr), HALF, 0, 0));
	char *successor = mmap(second_half(mr), HALF, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(successor == second_half(mr));
	check_half_gone(mr, successor);
}

// None of this takes a page from a region.
static void harmless(void)
{
	struct ibv_mr *mr = filled_region(map_at(NULL, 2UL * SIZE));
	char *memory = mr->addr;
	int status;
	CHECK(munmap(memory + 1, HALF) && errno == EINVAL);
	CHECK(madvise(memory + 1, HALF, MADV_DONTNEED) && errno == EINVAL && is_all(memory, SIZE, OLD));
	CHECK(mmap(memory, SIZE, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
	CHECK(!munmap(memory + SIZE, SIZE) && mremap(memory, SIZE, 2UL * SIZE, 0) == memory);
	CHECK(!madvise(memory, SIZE, MADV_WILLNEED) && !madvise(memory, SIZE, MADV_FREE));
	if (!fork())
		_exit(munmap(memory, SIZE));
	CHECK(wait(&status) > 0 && !status);
	check_alive(mr, 0);
	check_alive(mr, SIZE - MESSAGE);
	CHECK(!ibv_dereg_mr(mr));

	mr = filled_region(map_file(memfd_create("region", 0), MAP_SHARED));
	CHECK(!madvise(mr->addr, SIZE, MADV_DONTNEED));
	check_alive(mr, HALF);
	CHECK(!ibv_dereg_mr(mr));
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

// The program's own faults stay its own, and neither its handlers nor its mask get in xroce's way.
static void own_handlers(void)
{
	volatile char *forbidden = map_at(NULL, SIZE);
	sigset_t all, before;
	int status;
	CHECK(!mprotect((void *)forbidden, SIZE, PROT_NONE));
	if (!fork()) {
		CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
		_exit(*forbidden);
	}
	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);

	CHECK(signal(SIGSEGV, recover) == SIG_DFL);
	CHECK(!sigaction(SIGBUS, &(struct sigaction){.sa_handler = recover}, NULL));
	// Python's subprocess module resets its child's handlers like this.
	// NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
	if (!vfork())
		_exit(signal(SIGSEGV, SIG_DFL) != recover);
	// NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
	CHECK(wait(&status) > 0 && !status);
	if (!sigsetjmp(recovery, 1))
		CHECK(*forbidden && !"a fault");
	CHECK(!sigsetjmp(recovery, 1));
	truncate_and_check(MAP_SHARED);
	CHECK(!sigfillset(&all) && !pthread_sigmask(SIG_BLOCK, &all, &before));
	truncate_and_check(MAP_SHARED);
	CHECK(!pthread_sigmask(SIG_SETMASK, &before, NULL));
	CHECK(signal(SIGSEGV, SIG_DFL) == recover && signal(SIGBUS, SIG_DFL) == recover);
}

// Calls one of libc's functions once a region's file has been cut, and then meets the cut.
static void check_cut_after(const char *function, int number, sighandler_t handler)
{
	int file = memfd_create("region", 0);
	struct ibv_mr *mr = filled_region(map_file(file, MAP_SHARED));
	// Headers hide or deprecate most of them.
	void *call = dlsym(RTLD_DEFAULT, function);
	sigset_t before;
	step = function;
	check_alive(mr, 0);
	CHECK(call && !ftruncate(file, HALF) && !sigprocmask(SIG_BLOCK, NULL, &before));
	if (handler)
		CHECK(((sighandler_t(*)(int, sighandler_t))call)(number, handler) == SIG_DFL);
	else
		CHECK(((int (*)(int))call)(number) != -1);
	expect_gone(SEND_FROM, part(mr, HALF, MESSAGE));
	CHECK(!sigprocmask(SIG_SETMASK, &before, NULL) && !ibv_dereg_mr(mr));
}

static volatile sig_atomic_t signals_caught;

static void count_signal(int signal)
{
	signals_caught += signal == SIGBUS;
}

static void older_signal_functions(void)
{
	static const char *const setters[] = {"signal", "bsd_signal", "ssignal", "sigset", "sysv_signal", "__sysv_signal"};
	for (size_t nth = 0; nth < COUNT(setters); nth++) {
		signals_caught = 0;
		check_cut_after(setters[nth], SIGBUS, count_signal);
		CHECK(!signals_caught && !raise(SIGBUS) && signals_caught == 1);
		CHECK(signal(SIGBUS, SIG_DFL) == (strstr(setters[nth], "sysv") ? SIG_DFL : count_signal));
	}
	check_cut_after("sigset", SIGBUS, SIG_HOLD);
	check_cut_after("sighold", SIGBUS, NULL);
	check_cut_after("sigblock", 1 << (SIGBUS - 1), NULL);
	check_cut_after("sigsetmask", 1 << (SIGBUS - 1), NULL);
	check_cut_after("sigignore", SIGBUS, NULL);
	CHECK(signal(SIGBUS, SIG_DFL) == SIG_IGN);
}

static atomic_int is_suspended, is_finished;

static void suspend(int signal)
{
	is_suspended = signal;
	while (is_suspended)
		poll(NULL, 0, 1);
}

static void *write_until_finished(void *region)
{
	struct ibv_mr *mr = region;
	while (!is_finished) {
		post(pair.client->qp, IBV_WR_RDMA_WRITE, part(mr, 0, HALF), part(mr, HALF, HALF));
		CHECK(!next_status(pair.client->qp));
	}
	return NULL;
}

// A garbage collector stops a thread that may be in the middle of a copy, and changes other pages.
static void world_stopped(void)
{
	char *memory = map_at(NULL, 2UL * SIZE);
	struct ibv_mr *mr = register_memory(memory, 2UL * SIZE);
	pthread_t writer;
	CHECK(signal(SIGUSR1, suspend) != SIG_ERR && !pthread_create(&writer, NULL, write_until_finished, mr));
	for (int round = 0; round < (is_xroce ? 100 : 2); round++) {
		void *handle = dlopen("libc.so.6", RTLD_NOW);
		char *segment = attach_segment(NULL, HALF);
		CHECK(handle && !usleep(2000) && !pthread_kill(writer, SIGUSR1));
		while (!is_suspended)
			usleep(100);
		CHECK(!mprotect(memory + SIZE, SIZE, PROT_READ) && !mprotect(memory + SIZE, SIZE, PROT_READ | PROT_WRITE));
		CHECK(!dlclose(handle) && !shmdt(segment));
		is_suspended = 0;
	}
	is_finished = 1;
	CHECK(!pthread_join(writer, NULL) && !ibv_dereg_mr(mr));
}

// The least CPU time that some mappings take, in nanoseconds.
static long mapping_cost(void)
{
	long least = LONG_MAX;
	for (int round = 0; round < 20; round++) {
		struct timespec start, end;
		CHECK(!clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start));
		for (int nth = 0; nth < 20; nth++)
			CHECK(!munmap(map_at(NULL, SIZE), SIZE));
		CHECK(!clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end));
		long cost = (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
		least = cost < least ? cost : least;
	}
	return least;
}

// Regions overlap at random. A lost page is lost to each that has it, and their number slows no mapping.
static void many_regions(void)
{
	enum { PAGES = 256, LONGEST = 16, MOST = 30000, CHECKED = 150 };
	static struct ibv_mr *regions[MOST];
	size_t page = getpagesize(), count = is_xroce ? MOST : CHECKED;
	char *memory = map_at(NULL, (PAGES + LONGEST) * page);
	unsigned seed = 1;
	long cost = mapping_cost();
	for (size_t nth = 0; nth < count; nth++) {
		char *start = memory + rand_r(&seed) % PAGES * page;
		regions[nth] = register_memory(start, (1 + rand_r(&seed) % LONGEST) * page);
	}
	CHECK(!is_xroce || mapping_cost() < 10 * cost);
	for (size_t nth = CHECKED; nth < count; nth++)
		CHECK(!ibv_dereg_mr(regions[nth]));
	for (size_t nth = 0; nth < PAGES + LONGEST; nth += 3)
		map_at(memory + nth * page, page);
	for (size_t nth = 0; nth < CHECKED; nth++) {
		struct ibv_mr *mr = regions[nth];
		size_t offset = rand_r(&seed) % (mr->length / page) * page;
		if (((char *)mr->addr + offset - memory) / page % 3)
			CHECK(!operate(WRITE_TO, part(mr, offset, 8)));
		else
			expect_gone(WRITE_TO, part(mr, offset, 8));
		CHECK(!ibv_dereg_mr(mr));
	}
}

static void *replace_once_written(void *memory)
{
	while (!*(volatile char *)memory)
		usleep(10);
	return map_at(memory, SIZE);
}

// One thread maps over a region while another is placing WRITEs in it.
static void under_traffic(void)
{
	struct ibv_mr *source = filled_region(map_at(NULL, SIZE));
	int batches = 0, writes = is_xroce ? 8 : 1;
	for (int round = 0; round < (is_xroce ? 100 : 2); round++) {
		struct ibv_mr *target = register_memory(map_at(NULL, SIZE), SIZE);
		void *memory = target->addr;
		pthread_t replacer;
		int failed = 0;
		CHECK(!pthread_create(&replacer, NULL, replace_once_written, memory));
		// On xroce this goes on until the region has gone.
		do {
			for (int nth = 0; nth < writes; nth++)
				post(pair.client->qp, IBV_WR_RDMA_WRITE, part(source, 0, SIZE), part(target, 0, SIZE));
			for (int nth = 0; nth < writes; nth++)
				failed |= next_status(pair.client->qp) != IBV_WC_SUCCESS;
		} while (is_xroce && !failed && ++batches < 10000);
		CHECK(!pthread_join(replacer, NULL) && failed == is_xroce && is_all(memory, SIZE, 0));
		CHECK(!ibv_dereg_mr(target) && !munmap(memory, SIZE));
		pair = connect_pair(depths(1, 1), depths(1, 1));
	}
}

// Becomes a command that may not make memory both writable and executable, if the kernel can say so.
static void run_hardened(char **command)
{
	enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
	CHECK(!prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0L, 0L, 0L) || errno == EINVAL);
	CHECK(!execv(command[0], command));
}

int main(int count, char **arguments)
{
	static const struct test_case cases[] = {{"unmapped", unmapped}, {"mapped-over", mapped_over},
		{"remapped", remapped}, {"freed", freed}, {"break", break_lowered}, {"discarded", discarded},
		{"detached", detached}, {"unloaded", unloaded}, {"protected", protected}, {"truncated", truncated},
		{"own-instruction", by_own_instruction}, {"harmless", harmless}, {"handlers", own_handlers},
		{"older-signals", older_signal_functions}, {"partly-failed", partly_failed}, {"stopped", world_stopped},
		{"many", many_regions}, {"traffic", under_traffic}, {"ucx", beside_ucx}};
	static const struct test_case sanitized[] = {{"sanitized", freed_under_sanitizer}, {"truncated", truncated}};
	if (count > 2 && !strcmp(arguments[1], "hardened"))
		run_hardened(arguments + 2);
	CHECK(count > 2 && (is_sanitized || mallopt(M_TOP_PAD, 16 * SIZE)));
	library = arguments[2];
	set_up(arguments[1]);
	start_listening();
	peer = register_memory(map_at(NULL, SIZE), SIZE);
	pair = connect_pair(depths(1, 1), depths(1, 1));
	if (is_sanitized)
		run_cases(sanitized, COUNT(sanitized), arguments + 3);
	else
		run_cases(cases, COUNT(cases), arguments + 3);
	return 0;
}
