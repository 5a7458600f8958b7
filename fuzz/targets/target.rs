//! Parses a target and a list of hosts, and selects from a small fleet.

#![no_main]

use std::collections::BTreeMap;

use leasehand_model::HostName;
use leasehand_model::syntax::{Candidate, Target, expand_lists, names_from_list};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let _ = names_from_list(data);
    let expanded = expand_lists(&text, |_| Ok(b"web-1\ndb-1\n".to_vec()));
    let Ok(target) = expanded.and_then(|text| text.parse::<Target>()) else { return };
    assert_eq!(target.to_string().parse::<Target>().ok().as_ref(), Some(&target));

    let names = ["db-1", "web-1", "web-2.example.org"].map(|name| name.parse::<HostName>().unwrap());
    let pair = |key: &str, value: &str| BTreeMap::from([(key.to_owned(), value.to_owned())]);
    let (labels, facts) = ([pair("role", "db"), pair("role", "web"), pair("env", "Prod")], pair("os", "debian"));
    let fleet = names.iter().zip(&labels).map(|(name, labels)| Candidate { name, labels, facts: &facts });
    if let Ok(selected) = target.select(fleet.clone()) {
        assert!(fleet.filter(|host| target.matches(host)).map(|host| host.name).eq(&selected));
    }
});
