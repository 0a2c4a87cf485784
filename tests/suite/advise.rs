//! `limiter advise`.

use limiter_tests::agent::binary;
use limiter_tests::process::shell;
use limiter_tests::{Lab, logs};
use serde_json::Value;

#[test]
fn it_finds_the_nightly_job_and_its_advice_refuses_nothing() {
    let lab = Lab::new();
    lab.write("a.log", logs::month(false, 1) + "\r\nkey-acme broke off\n192.0.2.7 - key-nobody [01/Nov/2026:00:00:00 +0100] \"GET / HTTP/1.1\" 200 1\r\n");
    lab.write("b.log", logs::month(true, 1));
    let limiter = |arguments: &str| {
        shell(&format!(
            "cd '{}'; gzip < b.log | '{}' {arguments} --config limiter.toml",
            lab.path("").display(),
            binary().display()
        ))
    };
    let advise = |more: &str| {
        serde_json::from_str::<Value>(&limiter(&format!("advise a.log - --json {more}"))).unwrap()
    };
    lab.write("limiter.toml", logs::policy());
    let advice = advise("--report page.html");
    let of = |advice: &Value, tenant: &str| {
        advice["tenants"]
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["tenant"] == tenant)
            .unwrap()
            .clone()
    };

    let acme = of(&advice, "acme");
    assert!(acme["would_refuse"].as_u64().unwrap() > 70_000 && acme["changes"] == false, "{acme}");
    assert_eq!((&acme["window"]["cron"], &acme["window"]["minutes"]), (&"55 1 * * *".into(), &15.into()));
    let looper = of(&advice, "looper");
    assert_eq!(
        (&looper["proposed"], &looper["changes"], &looper["refused_in_log"]),
        (&looper["today"], &false.into(), &64_800.into())
    );
    assert_eq!(
        (&advice["skipped"]["unreadable"], &advice["skipped"]["unknown_user"]),
        (&1.into(), &1.into())
    );

    let (page, text) = (std::fs::read_to_string(lab.path("page.html")).unwrap(), limiter("advise a.log"));
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && text.contains("a.log:"));
    assert!(!(page + &text + &advice.to_string()).contains("key-"));

    lab.write("limiter.toml", logs::policy() + advice["toml"].as_str().unwrap());
    assert!(limiter("check").contains("is valid"));
    let after = advise("");
    assert!(
        ["acme", "looper", "<script>"].iter().all(|tenant| of(&after, tenant)["would_refuse"] == 0)
            && after["toml"] == "",
        "{after}"
    );
    assert!(
        limiter("explain --tenant acme --at 2027-05-01T02:00:00Z GET /v1/orders/1")
            .contains("open until 2027-05-01T02:10:00Z")
    );
}
