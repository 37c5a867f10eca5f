//! What one core does in each role on the in-memory link, with the ICRC on.
//!
//! Both engines run on one thread, and only the time inside one of them counts.

use std::hint::black_box;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use xroce_nic::link::MemoryLink;
use xroce_nic::wire::Network;
use xroce_nic::*;

const MESSAGE: usize = 65536;
const DEPTH: u64 = 128;

struct End {
    engine: Engine,
    link: [MemoryLink; 1],
    cq: CqId,
    qp: Qpn,
    buffer: Region,
}

impl End {
    fn new(host: u8, link: MemoryLink, mtu: Mtu) -> Self {
        let gid = |host: u8| Gid::from(IpAddr::from([10, 0, 0, host]));
        let mut engine = Engine::new(host, [host; 32]);
        let port = engine.add_port(Mac::default(), &[gid(host)]);
        let (pd, cq) = (engine.create_pd(), engine.create_cq(DEPTH as usize).unwrap());
        let buffer = engine.register(pd, MESSAGE, Access::all()).unwrap();
        let qp = engine.create_qp(QpConfig::new(QpType::Rc, pd, cq)).unwrap();

        // The other end's QP has the same number in its own block.
        let (other, psn) = (3 - host, Psn::new(0));
        let qpn = Qpn::new(u32::from(other) << 16 | qp.get() & 0xffff);
        let network = Network { source: gid(host), destination: gid(other), ..Network::default() };
        let remote = Remote { path: Path::new(port, network).unwrap(), qpn, psn };
        let receive = ReceiveParams::new(mtu, Some(remote));
        engine.connect(qp, Access::all(), receive, SendParams::new(psn)).unwrap();
        Self { engine, link: [link], cq, qp, buffer }
    }
}

/// Moves `count` WRITEs, and returns the time spent in the sender and in the receiver.
fn write([sender, receiver]: &mut [End; 2], count: u64, epoch: Instant) -> [Duration; 2] {
    let operation = Operation::Write { to: receiver.buffer.remote(0), immediate: None };
    let list = [sender.buffer.sge(0..MESSAGE)];
    let request = SendRequest::new(0, operation, Data::List(&list));
    let (mut posted, mut completed) = (0, 0);
    let (mut spent, mut start) = ([Duration::ZERO; 2], Instant::now());
    while completed < count {
        let now = (start - epoch).as_nanos() as Nanos;
        while posted < count.min(completed + DEPTH) {
            sender.engine.post_send(sender.qp, &request).unwrap();
            posted += 1;
        }
        sender.engine.poll(now, &mut sender.link);
        while let Some(completion) = sender.engine.poll_cq(sender.cq).unwrap() {
            assert_eq!(completion.status, Status::Success);
            completed += 1;
        }
        let middle = Instant::now();
        receiver.engine.poll(now, &mut receiver.link);
        let end = Instant::now();
        spent = [spent[0] + (middle - start), spent[1] + (end - middle)];
        start = end;
    }
    spent
}

fn roles(criterion: &mut Criterion, mtu: Mtu) {
    let (near, far) = MemoryLink::pair(256);
    let (mut ends, epoch) = ([End::new(1, near, mtu), End::new(2, far, mtu)], Instant::now());
    let mut group = criterion.benchmark_group(format!("mtu{mtu}"));
    group.throughput(Throughput::Bits(8 * MESSAGE as u64));
    for (index, role) in ["sender", "receiver"].into_iter().enumerate() {
        group.bench_function(role, |bencher| {
            bencher.iter_custom(|count| write(&mut ends, count, epoch)[index]);
        });
    }

    // The least that either role must do with a message.
    let mut memory = vec![7; 2 * MESSAGE];
    let aligned = memory.as_ptr().align_offset(64);
    let (source, rest) = memory[aligned..].split_at_mut(MESSAGE);
    // Some CPUs copy slowly to almost the same place in another page.
    let packet = &mut rest[2048..][..mtu.bytes()];
    group.bench_function("copy_and_crc", |bencher| {
        bencher.iter(|| {
            for payload in black_box(&*source).chunks(mtu.bytes()) {
                packet.copy_from_slice(payload);
                black_box(crc32fast::hash(black_box(&*packet)));
            }
        });
    });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    for bytes in [4096, 1024] {
        roles(&mut criterion, Mtu::from_bytes(bytes).unwrap());
    }
    criterion.final_summary();
}
