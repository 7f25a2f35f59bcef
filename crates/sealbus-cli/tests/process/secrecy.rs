//! What a relay, and the network around it, can see.

use std::fs;

use crate::harness::{Domain, Tap, files_under};

pub(crate) const SECRETS: [&str; 7] =
    ["diagnosis", "hypertension", "patient_name", "Lovelace", "cardiology", "ward/seven", "8675309.125"];

pub(crate) fn found_in(bytes: &[u8]) -> Vec<&'static str> {
    let text = String::from_utf8_lossy(bytes);
    SECRETS.into_iter().filter(|secret| text.contains(secret)).collect()
}

/// A process's writable memory, which holds whatever it has read from inside TLS and not yet overwritten.
#[cfg(target_os = "linux")]
fn memory_of(process: &crate::harness::Process) -> Vec<u8> {
    use std::os::unix::fs::FileExt;
    let memory = fs::File::open(format!("/proc/{}/mem", process.id())).unwrap();
    let region = |line: &str| {
        let (start, end) = line.split_once(" rw")?.0.split_once('-')?;
        let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).ok().map(|()| bytes)
    };
    fs::read_to_string(format!("/proc/{}/maps", process.id()))
        .unwrap()
        .lines()
        .filter_map(region)
        .collect::<Vec<_>>()
        .concat()
}

#[test]
fn no_value_or_field_name_is_in_the_relays_folder_logs_traffic_or_memory() {
    let host = Domain::empty().host.clone();
    let (to_authority, to_relay) = (Tap::new(&host), Tap::new(&host));
    let mut domain = Domain::serving(&format!("--advertise {}", to_authority.address));
    to_authority.point_at(domain.authority.as_ref().unwrap());
    domain.enrol("relay", "--kind relay");
    domain.relay = Some(domain.start("relay", &format!("relay -v --listen {host}:0 --advertise {}", to_relay.address)));
    to_relay.point_at(domain.relay.as_ref().unwrap());
    let domain = domain.with_stream("", &["bob"]);
    domain.admin("grant role:study subscribe s --where `unit = 'cardiology'` --fields diagnosis");

    let subscriber = domain.start("bob", "sub s --meta");
    domain.write(
        "p.csv",
        format!("patient_name,diagnosis,unit,dose\n{}", "Lovelace,hypertension,cardiology,8675309.125\n".repeat(200)),
    );
    domain.run("alice", "pub s p.csv --topic ward/seven", 0).says("200 to view 1");
    subscriber.await_lines(200);
    assert_eq!(found_in(subscriber.stdout().as_bytes()), SECRETS);

    let relay = domain.relay.as_ref().unwrap();
    let folder: Vec<u8> =
        files_under(&domain.path("relay")).iter().filter_map(|path| fs::read(path).ok()).flatten().collect();
    let traffic = [to_relay, to_authority].map(|tap| tap.recorded.lock().unwrap().clone());
    assert!(folder.len() > 200 * 90 && traffic[0].len() > 2 * 200 * 90 && !traffic[1].is_empty());
    let logs = relay.stderr() + &domain.authority.as_ref().unwrap().stderr();
    let inspected = ["relay", "admin", "bob"].map(|home| domain.run(home, "inspect s", 0).stdout).concat();
    for bytes in [&folder, &traffic[0], &traffic[1], logs.as_bytes(), inspected.as_bytes()] {
        assert_eq!(found_in(bytes), [""; 0]);
    }
    #[cfg(target_os = "linux")]
    assert_eq!((found_in(&memory_of(relay)), found_in(&memory_of(&subscriber))), (Vec::new(), SECRETS.to_vec()));
}
