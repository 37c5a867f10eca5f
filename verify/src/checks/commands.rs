//! The switch commands that confirm each check.

use super::Check;
use crate::report::Commands;

/// SONiC's and NX-OS's, with `#` for the receiver's port.
fn templates(check: Check) -> [&'static [&'static str]; 2] {
    const QUEUING: &str = "show queuing interface #";
    const POLICY: &str = "show policy-map interface #";
    const PFC: &str = "show interface priority-flow-control";
    match check {
        Check::Path => [
            &[
                "show interfaces status #",
                "show interfaces counters",
                "redis-cli -n 4 hgetall 'PORT_QOS_MAP|#'",
            ],
            &["show interface #", "show policy-map system type network-qos", POLICY],
        ],
        Check::Dcbx => {
            [&["show lldp neighbors #", "show pfc priority"], &["show lldp dcbx interface #", PFC]]
        }
        Check::Classification => [
            &[
                "redis-cli -n 4 hgetall 'PORT_QOS_MAP|#'",
                "show queue counters #",
                "show pfc priority",
            ],
            &["show class-map type qos", POLICY, QUEUING],
        ],
        Check::EcnMarking | Check::EcnCurve => [
            &["ecnconfig -l", "show queue wredcounters #", "show queue watermark unicast"],
            &["show policy-map interface # type queuing", QUEUING],
        ],
        Check::Cnp | Check::Fairness => [
            &["show queue counters", "show pfc counters"],
            &["show class-map type qos", "show queuing", PFC],
        ],
        Check::PfcLossless => [
            &[
                "show pfc counters",
                "show priority-group drop counters",
                "show priority-group watermark headroom",
                "mmuconfig -l",
            ],
            &[PFC, "show policy-map system type network-qos", QUEUING],
        ],
        Check::PfcHonoured | Check::PfcIsolation => [
            &["show pfc counters", "show pfc priority", "show pfc asymmetric"],
            &["show interface priority-flow-control detail", "show interface flowcontrol"],
        ],
        Check::EcnBeforePfc => [
            &["ecnconfig -l", "mmuconfig -l", "show priority-group watermark shared"],
            &["show policy-map interface # type queuing", QUEUING, PFC],
        ],
        Check::PfcWatchdog => [
            &["show pfcwd config", "show pfcwd stats"],
            &["show queuing pfc-queue interface # detail"],
        ],
        Check::Ecmp => [
            &["show ip route", "show switch-hash global", "show interfaces counters"],
            &["show ip route", "show ip load-sharing", "show interface counters"],
        ],
        Check::Trimming => {
            [&["show switch-trimming global", "show queue counters # --all"], &[QUEUING]]
        }
        Check::Srv6 => [
            &["show srv6 locators", "show srv6 static-sids"],
            &["show srv6 locator", "show srv6 sid"],
        ],
    }
}

/// People paste these, so a port's name from the wire gets in only if it is no more than a name.
pub fn of(check: Check, port: Option<&String>) -> Commands {
    let is_name = |port: &&String| {
        (1..40).contains(&port.len())
            && port.chars().all(|c| c.is_ascii_alphanumeric() || "/._".contains(c))
    };
    let port = port.filter(is_name).map_or("PORT", String::as_str);
    let [sonic, nxos] =
        templates(check).map(|lines| lines.iter().map(|line| line.replace('#', port)).collect());
    Commands { sonic, nxos }
}
