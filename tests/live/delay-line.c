// A long line between two interfaces: each frame waits for its turn at a rate, and then for a delay.
//   delay-line INTERFACE INTERFACE MEGABITS_A_SECOND ONE_WAY_MICROSECONDS SECONDS
// A rate of 0 is as fast as it can copy. The hosts must not leave checksums to their interfaces.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

enum { SLOTS = 8192, LONGEST = 4352, BATCH = 64, WIRE_OVERHEAD = 24 };

struct frame {
    int64_t due;
    size_t len;
    char bytes[LONGEST];
};

// The frames on their way from one interface to the other.
struct way {
    int from, to;
    unsigned head, tail;
    int64_t busy_until;
    struct frame frames[SLOTS];
};

static struct way ways[2];
static double nanos_per_byte;
static int64_t delay;

static int must(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int open_port(const char *name) {
    int port = must(socket(AF_PACKET, SOCK_RAW, 0), "socket");
    int room = 128 << 20;
    must(setsockopt(port, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room), "receive buffer");
    must(setsockopt(port, SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof room), "send buffer");
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET,
        .sll_protocol = htons(ETH_P_ALL),
        .sll_ifindex = (int)if_nametoindex(name),
    };
    must(address.sll_ifindex ? bind(port, (struct sockaddr *)&address, sizeof address) : -1, name);
    return port;
}

// Takes a batch of frames. When the line is full, they wait in the socket.
static void take(struct way *way) {
    for (int count = 0; count < BATCH && way->tail - way->head < SLOTS; count++) {
        struct frame *frame = &way->frames[way->tail % SLOTS];
        ssize_t len = recv(way->from, frame->bytes, LONGEST, MSG_DONTWAIT);
        if (len <= 0)
            return;
        int64_t arrival = now();
        int64_t start = arrival > way->busy_until ? arrival : way->busy_until;
        way->busy_until = start + (int64_t)(nanos_per_byte * (double)(len + WIRE_OVERHEAD));
        frame->len = (size_t)len;
        frame->due = way->busy_until + delay;
        way->tail++;
    }
}

// Sends a batch of the frames that are due, and returns when the next one is.
static int64_t give(struct way *way, int64_t otherwise) {
    for (int count = 0; way->head != way->tail; count++) {
        const struct frame *frame = &way->frames[way->head % SLOTS];
        if (count == BATCH || frame->due > now())
            return frame->due < otherwise ? frame->due : otherwise;
        send(way->to, frame->bytes, frame->len, 0);
        way->head++;
    }
    return otherwise;
}

int main(int count, char **arguments) {
    if (count != 6) {
        fputs("usage: delay-line INTERFACE INTERFACE MEGABITS MICROSECONDS SECONDS\n", stderr);
        return 2;
    }
    ways[0].from = ways[1].to = open_port(arguments[1]);
    ways[1].from = ways[0].to = open_port(arguments[2]);
    double megabits = atof(arguments[3]);
    nanos_per_byte = megabits > 0 ? 8000 / megabits : 0;
    delay = atoll(arguments[4]) * 1000;
    int64_t end = now() + atoll(arguments[5]) * 1000000000LL;
    puts("ready");
    fflush(stdout);

    while (now() < end) {
        take(&ways[0]);
        take(&ways[1]);
        int64_t wait = give(&ways[1], give(&ways[0], end)) - now();
        if (wait > 0) {
            struct pollfd ports[] = {{ways[0].from, POLLIN, 0}, {ways[1].from, POLLIN, 0}};
            struct timespec timeout = {wait / 1000000000, wait % 1000000000};
            ppoll(ports, 2, &timeout, NULL);
        }
    }
    return 0;
}
