//! Two agents on a wire in memory, with a clock that runs on within a step.

use std::cell::Cell;

use xroce_nic::link::{Fill, MemoryLink};
use xroce_nic::wire::{Frame, Network, Pause};
use xroce_nic::{Gid, Mac};

use super::*;
use crate::trial::{Hold, Stream};

const MS: Nanos = 1_000_000;

/// A switch port that obeys pauses in no time, as one does whose process takes the host's core.
struct SwitchPort {
    link: MemoryLink,
    is_paused: bool,
}

impl Link for SwitchPort {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        if self.is_paused { 0 } else { self.link.receive(max, take) }
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        self.link.transmit(&mut |priorities, frame| {
            let len = fill(priorities, frame)?;
            let pause = Pause::parse(frame.filled(len).parts()[0]);
            self.is_paused = pause.map_or(self.is_paused, |pause| !pause.stops().is_empty());
            Some(len)
        })
    }

    fn capacity(&self) -> usize {
        self.link.capacity()
    }

    fn waiting(&mut self) -> usize {
        self.link.waiting()
    }

    fn count_drops(&mut self, _: &mut Counters) {}
}

struct Machine<'a> {
    clock: &'a Cell<Nanos>,
    engine: Engine,
    port: SwitchPort,
}

impl Host for Machine<'_> {
    fn now(&self) -> Nanos {
        self.clock.replace(self.clock.get() + 1000)
    }

    fn split(&mut self) -> (&mut Engine, &mut dyn Link) {
        (&mut self.engine, &mut self.port)
    }

    fn use_stamps(&mut self, _: bool) -> Result<()> {
        Ok(())
    }

    fn path(&mut self, ends: [IpAddr; 2], _: Option<UsidPath>) -> Result<Path> {
        let [source, destination] = ends.map(Gid::from);
        Path::new(PortId(0), Network { source, destination, ..Network::default() }).context("mixed")
    }

    fn counters(&mut self) -> Counters {
        self.engine.counters()
    }

    fn audit(&mut self) -> xroce_nic::Audit {
        xroce_nic::Audit::default()
    }

    fn pauses(&mut self) -> Option<Pauses> {
        None
    }

    fn expiry(&mut self) -> Option<(IpAddr, u16)> {
        None
    }

    fn neighbour(&mut self) -> Option<Advertisement> {
        None
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn what_a_hold_releases_arrives_after_it_however_quick_the_switch() {
    let (clock, addresses) = (Cell::new(0), [1, 2].map(|host| IpAddr::from([10, 0, 0, host])));
    let trickle = Stream { gap: MS / 10, sampled: true, ..Stream::new([0, 1], (0, None), 256) };
    let hold = Hold { host: 1, priority: 3, start: MS, on: MS, period: 2 * MS, rounds: 1 };
    let trial = Trial { hold: Some(hold), ..Trial::new(3 * MS, [trickle]) };
    let (near, far) = MemoryLink::pair(256);
    let mut ends = [(0, near), (1, far)].map(|(me, link)| {
        let mut engine = Engine::new(me as u8 + 1, [0; 32]);
        engine.add_port(Mac::default(), &[addresses[me].into()]);
        let port = SwitchPort { link, is_paused: false };
        let (mut agent, mut host) = (Agent::default(), Machine { clock: &clock, engine, port });
        let (addresses, priority_map) = (addresses.into(), "shift".into());
        let setting =
            Setting { me, addresses, priority_map, priority: 3, cnp_dscp: 48, capture: false };
        agent.handle(&mut host, Request::Prepare(setting, trial.clone()));
        let Some(Reply::Prepared(offers)) = agent.reply() else { panic!("no offers") };
        (agent, host, offers)
    });
    let offers = [ends[1].2.clone(), ends[0].2.clone()];
    for ((agent, host, _), offers) in ends.iter_mut().zip(offers) {
        agent.handle(host, Request::Connect(offers));
        agent.handle(host, Request::Run(MS));
    }
    while clock.get() < 5 * MS {
        ends.iter_mut().for_each(|(agent, host, _)| _ = agent.step(host));
    }

    let [_, (mut agent, mut host, _)] = ends;
    let reading = agent.stop(&mut host).unwrap();
    let (held, arrivals) = (&reading.holds[0], &reading.tallies[&0].samples);
    let early = arrivals.iter().filter(|it| (held.from..held.until).contains(&it.1)).count();
    assert_eq!((arrivals.len(), early), (30, 0), "{held:?} {arrivals:?}");
}
