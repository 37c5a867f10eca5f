# shellcheck shell=bash disable=SC2154 # benches/run sets the variables
# `--busy-poll` against interrupts, on the zero-copy of igb and virtio_net in an emulated guest.

newest_linux() {
    "${as_root[@]}" env LINUX_PEER_KERNEL=backports tests/linux-peer/linux-peer "$@"
}

# Prints the guest's MiB/s toward the client host. A run that sends a packet twice gives no figure.
from_guest() { # FLAG...
    local command=(timeout 120 "$xroce" write_bw -n 300 -u 20 --json)
    "${as_root[@]}" ip netns exec "$client" "${command[@]}" -d eth2 &>"$scratch/log" &
    newest_linux run "$middle-3" -- "${command[@]}" -d eth0 --datapath zerocopy "$@" 203.0.113.1 |
        jq -e 'select(.counters.local.tx_retransmitted_packets == 0) | .results[-1].BW_average'
    wait $! || die "the server failed: $(<"$scratch/log")"
}

# All rounds at once, since even an idle guest would disturb the other measures.
round_polling() {
    local nic nth
    ((round == 1)) || return 0
    newest_linux prepare >&2
    on "$middle" 0 sh -ec 'ip tuntap add tap3 mode tap
        ip link set tap3 mtu 4200 txqueuelen 20000 master br0 up'
    for nic in igb virtio-zerocopy; do
        guests+=("$middle-3")
        newest_linux start "$middle-3" --netns "$middle" --tap tap3 --addr 203.0.113.3/24 \
            --nic "$nic" --cpus 2 >/dev/null
        for ((nth = 0; nth < rounds; nth++)); do
            record "polling_$nic" "$(from_guest --busy-poll)" "$(from_guest)"
        done
        stop_guests
    done
}

report_polling() {
    report polling_igb "emulated igb, --busy-poll, MiB/s" interrupts 'ratio >= 0.25'
    report polling_virtio-zerocopy "emulated virtio, --busy-poll, MiB/s" interrupts 'ratio >= 0.25'
}
