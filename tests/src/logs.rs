//! A generated month of access logs.

use std::fmt::Write;

use jiff::Timestamp;

use crate::tenant;

const START: i64 = 1_793_491_200;

/// The policy that the month was served under.
pub fn policy() -> String {
    let tenants: String = ["acme", "looper", "<script>"].map(|name| tenant(name, "plan = \"p\"")).concat();
    format!(
        "listen = \"[::]:1\"\nupstream = \"http://a\"\nroutes = [{{ match = \"/v1/orders/*\", class = \"read\" }}]\n[plans.p]\nlimits.default = {{ rate = \"2/s\", burst = 20 }}\n{tenants}"
    )
}

/// One of two hosts' logs, in the combined format or as JSON. `acme` has light traffic and a nightly job
/// at 02:00, `looper` spends an hour in a retry loop, and `<script>` has one spike. `scale` multiplies `acme`'s job.
pub fn month(json: bool, scale: usize) -> String {
    let (mut text, mut random) = (String::new(), fastrand::Rng::with_seed(json.into()));
    for second in 0..30 * 86_400 {
        let job = if (7200..7500).contains(&(second % 86_400)) { 5 * scale } else { 0 };
        let looping = usize::from((500_000..503_600).contains(&second));
        let callers = [
            ("key-acme", 200, job + usize::from(random.u8(..200) == 0)),
            ("looper", 200, looping),
            ("looper", 429, 9 * looping),
            ("<script>", 200, 90 * usize::from(second == 999_999)),
        ];
        for (user, status, count) in callers.into_iter().filter(|caller| caller.2 > 0) {
            let time = Timestamp::from_second(START + second).unwrap();
            let line = match json {
                true => format!(
                    r#"{{"time":"{time}","remote_user":"{user}","method":"GET","path":"/v1/orders/{second}","status":{status},"bytes":512}}"#
                ),
                false => format!(
                    r#"192.0.2.7 - {user} [{}] "GET /v1/orders/{second}?page=2 HTTP/1.1" {status} 512 "-" "sdk/1.0""#,
                    time.strftime("%d/%b/%Y:%H:%M:%S +0000")
                ),
            };
            (0..count).for_each(|_| writeln!(text, "{line}").unwrap());
        }
    }
    text
}
