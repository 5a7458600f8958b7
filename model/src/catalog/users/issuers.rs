//! Issuers, and the rights that claims earn with them.

use std::sync::Arc;

use serde_json::json;

use crate::catalog::registry::{Registry, Resource};
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::limits::MAX_ISSUERS;
use crate::records::{IssuerRecord, MatchedClaims, Record};
use crate::rights::Rights;
use crate::{Event, EventKind, Issuer, LoginGrant, Refusal, User};

#[derive(Default)]
pub(crate) struct Issuers {
    registry: Registry<IssuerEntry>,
}

struct IssuerEntry {
    record: Arc<IssuerRecord>,
    /// Those of each grant.
    rights: Vec<Rights>,
}

impl Resource for IssuerEntry {
    const NOUN: &str = "issuer";
    const LIMIT: usize = MAX_ISSUERS;

    fn name(&self) -> &str {
        &self.record.issuer.name
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Issuer(Box::new(IssuerRecord::clone(&self.record)))]
    }
}

impl Issuers {
    pub fn load(&mut self, record: IssuerRecord) {
        self.registry.load(IssuerEntry::new(record));
    }

    pub fn names(&self) -> Vec<String> {
        self.registry.names()
    }

    pub fn find(&self, name: &str) -> Result<&IssuerRecord, Refusal> {
        Ok(&self.registry.find(&name.trim().to_ascii_lowercase())?.record)
    }

    /// The grant that these claims match now.
    pub(super) fn grant(&self, claims: &MatchedClaims) -> Option<&LoginGrant> {
        let issuer = &self.registry.get(&claims.issuer)?.record.issuer;
        Some(&issuer.grants[claims.position_in(issuer)?])
    }

    /// Their issuer, and the rights of that grant.
    pub(super) fn rights(&self, claims: &MatchedClaims) -> Option<(&Arc<IssuerRecord>, &Rights)> {
        let IssuerEntry { record, rights } = self.registry.get(&claims.issuer)?;
        Some((record, &rights[claims.position_in(&record.issuer)?]))
    }

    /// Checks an issuer, and changes nothing.
    pub fn prepare(&self, cx: &LeaderContext, fleet: &Fleet, mut issuer: Issuer) -> Result<Issuer, Refusal> {
        issuer.admit()?;
        cx.meter.charge(cost::of_bytes(issuer.jwks.len()));
        self.registry.check_room(&issuer.name)?;
        let earlier = self.registry.get(&issuer.name).map_or(&[][..], |entry| &entry.record.issuer.grants);
        for (grant, number) in issuer.grants.iter().zip(1..) {
            // As for a user, a limit that was accepted once stays so when the host that it excludes is retired.
            if !earlier.iter().any(|earlier| earlier.spec.hosts == grant.spec.hosts) {
                let checked = fleet.check_limit(cx, &grant.spec.hosts);
                checked.map_err(|refusal| Refusal::new(refusal.kind, format!("grant {number}: {refusal}")))?;
            }
        }
        Ok(issuer)
    }

    pub(in crate::catalog) fn put(&mut self, cx: &mut LeaderContext, issuer: Issuer, user: &str) {
        let earlier = self.registry.get(&issuer.name).map(|entry| &*entry.record);
        if earlier.is_some_and(|earlier| earlier.issuer == issuer) {
            return;
        }
        let change = if earlier.is_some() { "replace" } else { "add" };
        let data = json!({"issuer": issuer.name, "change": change, "definition": issuer.to_json()});
        cx.event(Event::new(EventKind::IssuerChanged, &issuer.name, format!("user/{user}")).data(data));
        let is_same_provider = |earlier: &&IssuerRecord| {
            (&earlier.issuer.url, &earlier.issuer.client_id) == (&issuer.url, &issuer.client_id)
        };
        let since = earlier.filter(is_same_provider).map_or(cx.head().event, |earlier| earlier.since);
        self.registry.put(cx, IssuerEntry::new(IssuerRecord { issuer, since }));
    }

    pub fn remove(&mut self, cx: &mut LeaderContext, name: &str, user: &str) -> Result<(), Refusal> {
        let name = name.trim().to_ascii_lowercase();
        self.registry.remove(cx, &name)?;
        let data = json!({"issuer": name, "change": "remove"});
        cx.event(Event::new(EventKind::IssuerChanged, &name, format!("user/{user}")).data(data));
        Ok(())
    }
}

impl IssuerEntry {
    fn new(record: IssuerRecord) -> IssuerEntry {
        let specs = record.issuer.grants.iter().map(|grant| grant.spec.clone());
        IssuerEntry {
            rights: specs.map(|spec| Rights::of(&User { spec, ..Default::default() })).collect(),
            record: record.into(),
        }
    }
}
