//! What a store tells the directory, and when. No request waits for it.

use std::collections::BTreeMap;

use super::transaction::Transaction;
use crate::{
    durable_objects::{admin_messages::Publication, rpc},
    error::{ErrorKind, Result},
    identity::Id,
    platform::{ObjectAddress, ObjectRuntime},
    rate_limit::{Counter, Meter, Window, WindowCounter},
    storage::{OverridesEntry, StoreMonth, UsageTotals},
    time::Duration,
};

/// An edit waits for its publication, and must still respond within its own `RPC_TIMEOUT`.
const PUBLICATION_TIMEOUT: Duration = Duration::from_secs(3);

/// Each metered rule has a total for at most three months.
const MAX_USAGE_TOTALS: usize = 1000;

/// Drops the traffic of a token that has no usage, since the origin accepted none of its requests.
/// Its windows stay until they end. Returns whether there is thus nothing to publish.
pub fn discard_invalid_token<R: ObjectRuntime>(store: &mut Transaction<R>) -> Result<bool> {
    if !store.is_unconfirmed_token()
        || store.state.outbox.has_entries()
        || collect_months(store)?
            .iter()
            .flat_map(|month| month.totals.values())
            .any(|total| *total > 0)
    {
        return Ok(false);
    }
    let (runtime, state) = (store.runtime, &mut *store.state);
    for (key, counter) in state.counters.scan(runtime, "", "", MAX_USAGE_TOTALS)? {
        if counter.used() == 0 {
            state.counters.put(key, Counter::Window(WindowCounter::default()));
        }
    }
    state.counters.remove_expired(runtime, store.now)?;
    state.callers.remove_prefix(runtime, "")?;
    (state.activity, state.outbox.changed_at) = Default::default();
    store.clear_publication_due();
    store.save().map(|()| true)
}

/// The outbox keeps its entries until [`finish_publication`].
pub fn start_publication<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    store_id: &Id,
) -> Result<Publication> {
    let mut overrides = Vec::new();
    for caller in &store.state.outbox.changed_overrides {
        let current = store.load_overrides(caller.as_ref())?;
        overrides.push(OverridesEntry {
            store_id: store_id.clone(),
            caller: caller.clone(),
            overrides: current,
        });
    }
    let months = collect_months(store)?;
    store.clear_publication_due();
    let outbox = &mut store.state.outbox;
    // The directory orders publications by this, so it rises even if the clock does not.
    let published_at = store.now.max(outbox.published_at + Duration::from_millis(1));
    (outbox.changed_at, outbox.published_at) = (None, published_at);
    let audit_entries = outbox.audit_entries.clone();
    Ok(Publication { store_id: store_id.clone(), published_at, months, overrides, audit_entries })
}

pub async fn send_publication(
    runtime: &impl ObjectRuntime,
    shard: &ObjectAddress,
    publication: &Publication,
) -> Result<()> {
    let call = rpc::call(runtime, shard, publication);
    runtime.with_timeout(PUBLICATION_TIMEOUT, call).await.unwrap_or_else(|| {
        let timeout = PUBLICATION_TIMEOUT.as_millis();
        Err(ErrorKind::Rpc
            .with_message(format!("the directory did not respond within {timeout} ms")))
    })
}

fn collect_months<R: ObjectRuntime>(store: &Transaction<R>) -> Result<Vec<StoreMonth>> {
    let (state, prefix) = (&*store.state, Meter::Usage(Window::Month(1)).key_prefix());
    let mut totals_by_month = BTreeMap::<String, UsageTotals>::new();
    for (key, counter) in state.counters.scan(store.runtime, prefix, "", MAX_USAGE_TOTALS)? {
        let Some((rule, month)) = key.strip_prefix(prefix).and_then(|rest| rest.split_once(':'))
        else {
            continue;
        };
        totals_by_month
            .entry(month.to_owned())
            .or_default()
            .insert(rule.to_owned(), counter.used());
    }
    let last_seen_at =
        state.activity.last_seen_at.filter(|_| store.now < state.activity.expires_at());
    let active_month = last_seen_at
        .map(|at| at.get_month_bounds(state.billing_day.unwrap_or(1)).start.to_year_month());
    if let Some(month) = &active_month {
        totals_by_month.entry(month.clone()).or_default();
    }
    let to_month = |(month, totals)| {
        let last_seen_at = last_seen_at.filter(|_| active_month.as_ref() == Some(&month));
        let hours = last_seen_at.map(|_| state.activity.hours.clone().into());
        StoreMonth {
            month,
            totals,
            last_seen_at: last_seen_at.unwrap_or_default(),
            hours: hours.unwrap_or_default(),
        }
    };
    Ok(totals_by_month.into_iter().map(to_month).collect())
}

/// Drops what the directory now has. What has changed again since then stays.
pub fn finish_publication<R: ObjectRuntime>(
    store: &mut Transaction<R>,
    publication: &Publication,
    is_delivered: bool,
) -> Result<()> {
    if !is_delivered {
        store.state.outbox.changed_at = Some(store.now);
        store.state.outbox.has_failed = true;
        return store.save();
    }
    store.state.outbox.has_failed = false;
    if publication.overrides.is_empty() && publication.audit_entries.is_empty() {
        return Ok(());
    }
    for entry in &publication.overrides {
        if store.load_overrides(entry.caller.as_ref())? == entry.overrides {
            store.state.outbox.changed_overrides.retain(|caller| *caller != entry.caller);
        }
    }
    store.state.outbox.audit_entries.retain(|entry| !publication.audit_entries.contains(entry));
    store.save()
}
