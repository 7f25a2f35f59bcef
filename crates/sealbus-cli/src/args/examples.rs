//! An example for every command, shown in its help and in its manual page.

use clap::Command;

/// One example on each line. Each belongs to the command that its first words name.
const EXAMPLES: &str = r#"
demo
demo --console
init acme --listen 0.0.0.0:7420 --advertise authority.example:7420
serve
serve --no-relay --console 127.0.0.1:7480 --metrics 127.0.0.1:7490
store move postgres://sealbus@db.example/sealbus
store forget second.example:7420
invite meter --role sensors --out meter.invite
invite meter --node --out spare.invite
invite workers --reusable --attr site=north --out workers.invite
invite dana --operator --out dana.invite
member show meter
member set meter --role sensors --attr site=north
invite cloud --kind relay --out cloud.invite
join meter.invite
relay --listen 0.0.0.0:7421 --advertise relay.example:7421
broker --listen 127.0.0.1:7421 --platform simulated
attest measure
attest allow MEASUREMENT --until 90d
attest deny MEASUREMENT
attest list
attest period 10m
attest verify quote.bin collateral.json
link add west east --latency 12ms --bandwidth 10Mbit
link remove west east
link list
attach meter --at west --at east
locate authority.example:7420
drain west --to east
limit north --max-members 50 --peers no
stream add weather
stream add weather --mode mesh --index location --index temp_max=-20..44/4
stream add grid --via tls://nats.example --via-setup-credentials authority.creds
stream set weather --retain 7d --rotate-every 24h
stream set weather --retain 1h --discard
stream set weather --copies 2
stream add readings --partition-by customer,device
stream permissions grid
stream remove weather --discard
grant role:analyst subscribe weather --where "location = 'Seattle'" --fields date,temp_max
grant role:sensors publish weather --topic 'sites/$member.site/$member/#'
revoke bob weather
revoke bob --node 5f0c19e2
revoke bob
readmit alice@clinic
rotate weather
erase readings --where "customer = 'globex'" --discard
export > policy.toml
apply policy.toml --dry-run
module add modules/example-chacha.wasm
module list
module ban des
module unban des
module approve cipher.wasm --key approval.key
module keygen approval.key
module rekey next.key --key approval.key
rekey meter
rekey '*'
rekey meter --admit-copy
pad rekey '*'
pad remodule meter chacha20-poly1305
pad refill meter
root rotate --algorithm ml-dsa-65 --overlap 24h
preview bob weather readings.csv --fields date,temp_max
grants weather
members --json
peers
streams
pub weather readings.csv --time-field date
pub observations bundle.json --each entry.resource
sub weather --from start --no-follow --where "temp_max > 30"
gateway mqtt plant --listen 127.0.0.1:1883
gateway mqtt plant --listen 0.0.0.0:8883 --users users.toml --cert cert.pem --key key.pem
gateway c37118 phasors --connect 10.0.0.7:4712/60
gateway c37118 phasors --listen 127.0.0.1:4712
gateway user boiler7 --users users.toml --publish 'plant/7/#' --subscribe 'commands/7/#'
status
doctor weather --where "temp_max > 30"
audit log --who bob --from 30d
audit who weather --field owner --on 2026-03-01
audit head > march.head
audit export > audit.jsonl
audit verify --head march.head
audit verify --file audit.jsonl --head march.head
backup first.backup --new-key /media/safe/acme.key
backup /srv/backups/monday.backup
restore monday.backup --key /media/safe/acme.key
recover
recover --confirm
bench --size 1KiB
inspect weather --count 5
completions bash > ~/.local/share/bash-completion/completions/sealbus
man ~/.local/share/man/man1
"#;

/// Adds the examples to the help of every subcommand of `command`, whose own name is `words`. A command with
/// subcommands shows the examples of them all.
pub(super) fn add(command: Command, words: &str) -> Command {
    command.mut_subcommands(|subcommand| {
        let words = format!("{words}{} ", subcommand.get_name());
        let own: Vec<&str> = EXAMPLES.lines().filter(|example| format!("{example} ").starts_with(&words)).collect();
        let heading = if own.len() == 1 { "Example:" } else { "Examples:" };
        let text = own.iter().fold(heading.to_owned(), |text, example| format!("{text}\n  sealbus {example}"));
        add(subcommand.after_help(text), &words)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_have_examples(command: &Command) {
        for subcommand in command.get_subcommands() {
            let help = subcommand.get_after_help().unwrap().to_string();
            assert!(help.contains("\n  sealbus "), "{} has no example", subcommand.get_name());
            all_have_examples(subcommand);
        }
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        all_have_examples(&crate::args::command());
        for example in EXAMPLES.trim().lines() {
            let words = shlex::split(&format!("sealbus {example}").replace("MEASUREMENT", &"ab".repeat(32))).unwrap();
            let parsed = crate::args::command().try_get_matches_from(words.iter().take_while(|word| *word != ">"));
            assert!(parsed.is_ok(), "{example}: {}", parsed.unwrap_err());
        }
    }
}
