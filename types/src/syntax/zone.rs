//! Time zones by name, from the system's database or, where it has none, the bundled one.

use jiff::tz::{self, TimeZone};

use super::error::{did_you_mean, nearest, quote};

/// Finds a zone, ignoring case; no name means UTC. The error is a clause for the caller's message.
pub(super) fn find(name: &str) -> Result<TimeZone, String> {
    let name = name.trim();
    if name.is_empty() || name.eq_ignore_ascii_case("UTC") {
        return Ok(TimeZone::UTC);
    }
    // Some databases list `localtime`, which would change meaning when another controller takes the lead.
    let is_portable = |name: &str| !name.eq_ignore_ascii_case("localtime");
    if let Some(zone) = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown() && is_portable(name)) {
        return Ok(zone);
    }
    let known: Vec<String> = tz::db().available().map(|zone| zone.to_string()).filter(|n| is_portable(n)).collect();
    let city = name.rsplit('/').next().unwrap_or(name).replace(' ', "_");
    let same_city = known.iter().find(|zone| zone.rsplit('/').next().is_some_and(|c| c.eq_ignore_ascii_case(&city)));
    let spelling = same_city.or_else(|| nearest(name, &known));
    Err(format!("{} is not a time zone such as `Europe/Berlin` or `UTC`{}", quote(name), did_you_mean(spelling)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_is_found_in_any_case_and_a_near_miss_is_corrected() {
        assert_eq!(find(" europe/berlin ").unwrap().iana_name(), Some("Europe/Berlin"));
        assert!(find("Europe/Berlni").unwrap_err().contains("did you mean `Europe/Berlin`"));
        assert!(find("new york").unwrap_err().contains("did you mean `America/New_York`"));
    }

    #[test]
    fn a_zone_that_depends_on_the_machine_is_refused() {
        for name in ["localtime", "Etc/Unknown", "../../../etc/localtime"] {
            assert!(find(name).is_err(), "{name}");
        }
    }

    #[test]
    fn zones_are_bundled_for_machines_without_a_database() {
        assert!(tz::TimeZoneDatabase::bundled().get("Europe/Berlin").is_ok());
    }
}
