//! The kernel program, frame by frame.

use std::net::SocketAddr;

use limiter_core::decision::Outcome::{self, Admitted, Quota};
use limiter_core::units::{Charge, Priority};
use limiter_daemon::kernel::Hook;
use limiter_tests::client::{bearer, head};
use limiter_tests::packet::{Packet, RST, SYN};
use limiter_tests::program::{PORT, Program};

const POLICY: &str = r#"
    routes = [{ match = "POST /pay/{id}", cost = 2, priority = "critical" }, { match = "/free", exempt = true }]
    plans.p = { max_priority = "high", limits.default.rate = "1000/day" }
    tenants.a.plan = "p"
"#;

pub fn request(client: u16) -> Packet {
    Packet::new(
        ([192, 0, 2, 1], client).into(),
        ([192, 0, 2, 2], PORT).into(),
        head("GET", "/", &[&bearer("a")]),
    )
}

pub fn on_both_hooks(test: impl Fn(&Program, &limiter_daemon::ledger::Account)) {
    for hook in [Hook::Xdp, Hook::Tc] {
        let program = Program::load(hook, POLICY);
        test(&program, &program.learn("Bearer key-a", "a", "default"));
    }
}

fn outcome(program: &Program, packet: &Packet) -> Option<Outcome> {
    assert!(!program.run(&packet.frame(), 1).dropped);
    program.collect(packet.from).map(|ticket| ticket.verdict.outcome)
}

#[test]
fn only_a_plain_head_with_a_known_token_gets_a_ticket() {
    let v6 = |port| SocketAddr::new([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into(), port);
    let saying = |text: String| Packet { payload: text.into(), ..request(1) };
    let whole = head("GET", "/", &[&bearer("a")]);
    let table = [
        ("IPv4", request(1), Some(Admitted)),
        ("IPv6", Packet { from: v6(1), to: v6(PORT), ..request(1) }, Some(Admitted)),
        ("VLAN", Packet { vlan: true, ..request(1) }, Some(Admitted)),
        (
            "a long head",
            saying(head("GET", "/", &[&format!("Cookie: {}", "x".repeat(1900)), &bearer("a")])),
            Some(Admitted),
        ),
        ("another port", Packet { to: ([192, 0, 2, 2], 22).into(), ..request(1) }, None),
        ("data on a SYN", Packet { flags: SYN, ..request(1) }, None),
        ("data on a reset", Packet { flags: RST, ..request(1) }, None),
        ("a bare ACK", saying(String::new()), None),
        ("half a head", saying(whole[..whole.len() - 2].into()), None),
        ("an unknown token", saying(head("GET", "/", &[&bearer("b")])), None),
        ("a second credential", saying(head("GET", "/", &[&bearer("a"), "X-Api-Key: b"])), None),
        ("no token", saying(head("GET", "/", &[])), None),
        ("an exempt route", saying(head("GET", "/free", &[&bearer("a")])), None),
        ("an odd path", saying(head("GET", "/a/../b", &[&bearer("a")])), None),
        ("HTTP/2", saying("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into()), None),
    ];
    on_both_hooks(|program, account| {
        for (port, (name, packet, expected)) in (1..).zip(&table) {
            let packet = Packet { from: SocketAddr::new(packet.from.ip(), port), ..packet.clone() };
            assert_eq!(outcome(program, &packet), *expected, "{name}");
        }
        let counts = program.kernel.counts();
        assert_eq!(
            (account.bucket.spent(), counts.tickets, counts.unknown_tokens, counts.unread_heads),
            (4, 4, 3, 3)
        );
    });
}

#[test]
fn a_ticket_has_the_routes_cost_and_the_plans_cap_on_priority() {
    on_both_hooks(|program, _| {
        let mut packet = Packet { payload: head("POST", "/PAY/7?x", &[&bearer("a")]).into(), ..request(1) };
        program.run(&packet.frame(), 1);
        assert_eq!(
            program.collect(packet.from).unwrap().charge,
            Charge { cost: 2, priority: Priority::High }
        );
        let outcomes: Vec<_> = (0..500).map(|_| (packet.advance(), outcome(program, &packet)).1).collect();
        assert_eq!(outcomes[498..], [Some(Admitted), Some(Quota)]);
    });
}

#[test]
fn retransmissions_bodies_and_live_tickets_are_left_alone() {
    on_both_hooks(|program, account| {
        let mut packet = Packet { sequence: u32::MAX - 9, ..request(1) };
        assert_eq!([outcome(program, &packet), outcome(program, &packet)], [Some(Admitted), None]);

        let slot = program.kernel.bridge.slot(packet.from);
        slot.begin().unwrap();
        packet.advance();
        program.run(&packet.frame(), 1);
        slot.end();
        assert_eq!(outcome(program, &packet), None, "a body, sent again after its request has ended");

        for _ in 0..3 {
            packet.advance();
            program.run(&packet.frame(), 1);
        }
        assert_eq!((account.bucket.spent(), program.collect(packet.from).is_some()), (2, true));

        program.run(&Packet { flags: SYN, sequence: 4, payload: Vec::new(), ..request(1) }.frame(), 1);
        assert_eq!(
            outcome(program, &Packet { sequence: 5, ..request(1) }),
            Some(Admitted),
            "a new connection from the same port"
        );
    });
}

#[test]
fn nothing_happens_once_the_heartbeat_has_lapsed() {
    on_both_hooks(|program, account| {
        let settings = program.kernel.tables.settings;
        settings.heartbeat.store((limiter_daemon::clock::now() - limiter_core::settings::HEARTBEAT_LIFE).0);
        assert!(!program.run_unattended(&request(1).frame(), 1).dropped);
        assert_eq!(account.bucket.spent(), 0);
    });
}

#[test]
fn damaged_frames_pass_and_are_charged_only_with_a_ticket() {
    on_both_hooks(|program, account| {
        let mut random = fastrand::Rng::with_seed(3);
        for port in 0..3000 {
            let mut frame = request(port).frame();
            // The kernel refuses to run a frame that lacks the header which its type announces.
            let at = random.usize(14..frame.len());
            frame[at] = random.u8(..);
            frame.truncate(if random.bool() { random.usize(54..frame.len()) } else { frame.len() });
            assert!(!program.run(&frame, 1).dropped);
        }
        let mut charged = 0;
        let never = limiter_core::units::Ticks::NEVER;
        program
            .kernel
            .bridge
            .beat(never, never, |ticket| charged += i64::from(ticket.verdict.outcome == Admitted));
        assert!(charged > 100 && charged == account.bucket.spent());
    });
}
