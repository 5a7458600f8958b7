//! What the controller may rely on, whichever store it has.

use std::time::Instant;

use leasehand_controller::store::{EmbeddedStore, Item, MAX_COMMIT_BYTES, MAX_OPS, MAX_PAGE, Precondition, StoreError};
use leasehand_tests::etcd::EtcdCluster;

use super::*;

type AnyStore = dyn Store + 'static;

macro_rules! on_both_stores {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use super::*;

            #[tokio::test]
            async fn on_redb() {
                let dir = tempfile::tempdir().unwrap();
                $case(&EmbeddedStore::open(&dir.path().join("store")).unwrap()).await;
            }

            #[tokio::test]
            async fn on_etcd() {
                let cluster = EtcdCluster::start(1).await;
                $case(&cluster.store(&[0]).await).await;
            }
        }
    )*};
}

on_both_stores![
    a_key_remembers_its_creation_until_it_is_deleted,
    a_commit_applies_only_if_every_guard_holds,
    pages_cover_a_span_once_and_in_order,
    values_of_a_mebibyte_can_be_listed,
    commits_are_held_to_the_same_limits,
    a_watch_gives_every_change_once_until_its_history_is_compacted,
    keys_end_with_their_lease,
    a_lease_expires_unasked_unless_it_is_renewed,
    racing_increments_lose_nothing,
];

async fn a_key_remembers_its_creation_until_it_is_deleted(store: &AnyStore) {
    assert_eq!(store.get("k").await, Ok(None));
    let created = write(store, [put("k", "one"), put("kk", "")]).await;
    let modified = write(store, [put("k", &b"\0\xff"[..])]).await;
    assert!(modified > created);
    let item = Item { key: "k".into(), value: Bytes::from_static(b"\0\xff"), created, modified };
    assert_eq!(store.get("k").await, Ok(Some(item)));
    assert_eq!(store.get("kk").await.unwrap().unwrap().value, "");

    let deleted = write(store, [Op::Delete("k".into())]).await;
    assert_eq!(write(store, [Op::Delete("k".into())]).await, deleted, "a commit that changes nothing has no revision");
    assert_eq!(write(store, []).await, deleted);
    let again = write(store, [put("k", "two")]).await;
    assert_eq!(store.get("k").await.unwrap().unwrap().created, again);

    let health = store.health().await.unwrap();
    assert!(health.size >= health.used && health.used > 0 && health.alarms.is_empty(), "{health:?}");
    assert!(matches!(&health.members[..], [only] if only.healthy && only.leader), "{health:?}");
}

async fn a_commit_applies_only_if_every_guard_holds(store: &AnyStore) {
    let created = write(store, [put("k", "one")]).await;
    let modified = write(store, [put("k", "two")]).await;
    let (k, none) = (|| "k".to_owned(), || "none".to_owned());
    let holding = vec![
        Precondition::Created(k(), created),
        Precondition::Modified(k(), modified),
        Precondition::Absent(none()),
        Precondition::Modified(none(), 0),
    ];
    let ops = vec![put("new", "x"), Op::Delete(k())];
    for failing in [
        Precondition::Absent(k()),
        Precondition::Created(k(), modified),
        Precondition::Modified(k(), created),
        Precondition::Created(none(), created),
    ] {
        let preconditions = [holding.clone(), vec![failing]].concat();
        assert_eq!(store.commit(preconditions, ops.clone()).await, Ok(Outcome::Refused));
        assert_eq!(keys(store, "").await, ["k"]);
    }
    assert!(matches!(store.commit(holding, ops).await, Ok(Outcome::Committed(at)) if at > modified));
    assert_eq!(keys(store, "").await, ["new"]);
}

async fn pages_cover_a_span_once_and_in_order(store: &AnyStore) {
    let lease = store.grant(10 * MINUTE).await.unwrap().id;
    let names: Vec<_> = (0..MAX_PAGE + 50).map(|n| format!("p/{n:04}")).collect();
    let ops: Vec<_> = names
        .iter()
        .enumerate()
        .map(|(n, key)| if n % 5 == 1 { put_leased(key, lease) } else { put(key, "v") })
        .collect();
    for batch in ops.chunks(MAX_OPS) {
        write(store, batch).await;
    }
    let revision = write(store, [put("p", "before"), put("p0", "after")]).await;
    assert_eq!(keys(store, "p/").await, names);

    let span = Span { start: "p/0000".into(), end: "p/0012".into() };
    for limit in 1..=13 {
        let (mut rest, mut seen) = (span.clone(), Vec::new());
        loop {
            let page = store.range(&rest, limit, None).await.unwrap();
            assert_eq!((page.items.len(), page.revision), (limit.min(12 - seen.len()), revision));
            seen.extend(page.items.into_iter().map(|item| item.key));
            assert_eq!(page.more, seen.len() < 12);
            if !page.more {
                break;
            }
            rest = span.after(seen.last().unwrap());
        }
        assert_eq!(seen, names[..12]);
    }

    for (start, end) in [("p", "p"), ("q", "p"), ("p", ""), ("", "\0")] {
        let empty = Span { start: start.into(), end: end.into() };
        assert_eq!(store.list(empty.clone()).await, Ok((Vec::new(), revision)));
        assert_eq!(write(store, [Op::DeleteSpan(empty)]).await, revision);
    }
    write(store, [Op::DeleteSpan(Span::prefix("p/")), Op::DeleteSpan(span), Op::Delete("p/0001".into())]).await;
    assert_eq!(keys(store, "").await, ["p", "p0"]);
}

async fn values_of_a_mebibyte_can_be_listed(store: &AnyStore) {
    let values: Vec<Bytes> = (0..20).map(|n| vec![n; 1 << 20].into()).collect();
    for value in &values {
        write(store, [put(&format!("big/{:02}", value[0]), value.clone())]).await;
    }
    let (items, _) = store.list(Span::prefix("big/")).await.unwrap();
    assert!(items.iter().map(|item| &item.value).eq(&values));
}

async fn commits_are_held_to_the_same_limits(store: &AnyStore) {
    let puts = |count, size| (0..count).map(|n| put(&format!("{n:03}"), vec![0; size])).collect::<Vec<_>>();
    let preconditions = |count| (0..count).map(|n| Precondition::Absent(format!("{n:03}"))).collect::<Vec<_>>();
    for (preconditions, ops) in
        [(vec![], puts(MAX_OPS + 1, 0)), (preconditions(MAX_OPS + 1), vec![]), (vec![], puts(1, MAX_COMMIT_BYTES))]
    {
        assert!(matches!(store.commit(preconditions, ops).await, Err(StoreError::TooLarge(_))));
    }
    for clash in [put("a", "2"), Op::Delete("a".into()), Op::DeleteSpan(Span::prefix("")), put("", "no key")] {
        assert!(matches!(store.commit(vec![], vec![put("a", "1"), clash]).await, Err(StoreError::Broken(_))));
    }
    assert_eq!(keys(store, "").await, [""; 0]);
    let largest = store.commit(preconditions(MAX_OPS), puts(MAX_OPS, MAX_COMMIT_BYTES / MAX_OPS - 6)).await;
    assert!(matches!(largest, Ok(Outcome::Committed(_))), "{largest:?}");
}

async fn a_watch_gives_every_change_once_until_its_history_is_compacted(store: &AnyStore) {
    let change = |key: &str, value: Option<&'static str>, created, revision| Change {
        key: key.into(),
        value: value.map(Bytes::from),
        created,
        revision,
    };
    let watch = |after| store.watch(Span::prefix("w/"), after);
    let first = write(store, [put("w/a", "1")]).await;
    let second = write(store, [put("w/b", "2"), put("other", "x"), put("w/a", "3")]).await;
    let mut live = watch(first);
    let expected = [change("w/b", Some("2"), second, second), change("w/a", Some("3"), first, second)];
    assert_eq!(changes_until(&mut live, second).await, expected);
    assert_eq!(changes_until(&mut watch(0), second).await.len(), 3);

    let quiet = write(store, [put("other", "y")]).await;
    let third = write(store, [Op::DeleteSpan(Span::prefix("w/"))]).await;
    assert_eq!(changes_until(&mut live, third).await, [change("w/a", None, 0, third), change("w/b", None, 0, third)]);

    store.compact(third).await.unwrap();
    store.compact(second).await.unwrap();
    assert!(matches!(store.compact(third + 100).await, Err(StoreError::Broken(_))));
    let fourth = write(store, [put("w/c", "4")]).await;
    for mut watch in [live, watch(third)] {
        assert_eq!(changes_until(&mut watch, fourth).await, [change("w/c", Some("4"), fourth, fourth)]);
    }
    let mut late = watch(quiet);
    assert_eq!(next(&mut late).await, Some(Err(StoreError::Compacted)), "it would have missed the deletes");
    assert_eq!(next(&mut late).await, None);
}

async fn keys_end_with_their_lease(store: &AnyStore) {
    let (lease, other) = (store.grant(MINUTE).await.unwrap(), store.grant(MINUTE).await.unwrap());
    assert_eq!(lease.ttl, MINUTE);
    let created =
        write(store, [put("adopted", "plain"), put_leased("freed", lease.id), put_leased("moved", lease.id)]).await;
    let before =
        write(store, [put_leased("adopted", lease.id), put("freed", "plain"), put_leased("moved", other.id)]).await;
    assert!(store.list(Span::prefix("")).await.unwrap().0.iter().all(|item| item.created == created));

    store.renew(lease.id).await.unwrap();
    store.revoke(lease.id).await.unwrap();
    let changes = next(&mut store.watch(Span::prefix(""), before)).await.unwrap().unwrap();
    assert!(matches!(&changes[..], [Change { key, value: None, .. }] if key == "adopted"), "{changes:?}");
    assert_eq!(store.revoke(lease.id).await, Ok(()));
    assert_eq!(store.renew(lease.id).await, Err(StoreError::LeaseGone));
    assert_eq!(store.commit(vec![], vec![put("a", "1"), put_leased("b", lease.id)]).await, Err(StoreError::LeaseGone));
    assert_eq!(keys(store, "").await, ["freed", "moved"]);
}

async fn a_lease_expires_unasked_unless_it_is_renewed(store: &AnyStore) {
    // The renewed lease is the older, so without its renewals it would end first.
    let renewed = store.grant(Duration::from_secs(3)).await.unwrap();
    let neglected = store.grant(Duration::from_secs(4)).await.unwrap();
    let revision = write(store, [put_leased("renewed", renewed.id), put_leased("neglected", neglected.id)]).await;
    let mut watch = store.watch(Span::prefix(""), revision);
    let mut last_renewal = Instant::now();
    let first = loop {
        tokio::select! {
            changes = watch.next() => break changes.unwrap().unwrap(),
            () = tokio::time::sleep(renewed.ttl / 10) => {
                last_renewal = Instant::now();
                store.renew(renewed.id).await.unwrap();
            }
        }
    };
    assert!(matches!(&first[..], [Change { key, value: None, .. }] if key == "neglected"), "{first:?}");
    assert_eq!(next(&mut watch).await.unwrap().unwrap()[0].key, "renewed");
    assert!(last_renewal.elapsed() >= renewed.ttl);
    assert_eq!(store.renew(renewed.id).await, Err(StoreError::LeaseGone));
}

async fn racing_increments_lose_nothing(store: &AnyStore) {
    write(store, [put("count", vec![0])]).await;
    let increment = async || loop {
        let item = store.get("count").await.unwrap().unwrap();
        let commit = store
            .commit(vec![Precondition::Modified(item.key, item.modified)], vec![put("count", vec![item.value[0] + 1])]);
        if commit.await.unwrap() != Outcome::Refused {
            break;
        }
    };
    futures::future::join_all((0..20).map(|_| increment())).await;
    assert_eq!(store.get("count").await.unwrap().unwrap().value[0], 20);
}
