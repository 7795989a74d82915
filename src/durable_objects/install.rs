//! The Install object owns the records of one install or merchant key.
//!
//! It calls the Store object on the Worker's behalf, so a write costs the Worker one round trip.
//! It also caches its install's rejections, so a looping app does not load its store.

use std::cell::RefCell;

use super::{
    CallerAddress, RejectionCache, StoreClient,
    admin_messages::{
        EraseRecords, FindRecords, InspectRecord, RecordEdit, RecordPhase, RecordSummary,
        SyncInstall,
    },
    alarm::reschedule_on_error,
    key_locks::KeyLocks,
    messages::{
        AdmitRequest, AdmitResponse, ClaimResult, CountedChecks, GetPart, ImportInstall,
        LimitRequest, Ping, PutPart, RenewClaim, SettleClaim,
    },
    record_store::{RecordStore, summarize_record},
    rpc::{self, IncomingCall, RpcRequest, WithBody, encode_error, encode_response},
    wait_list::WaitList,
};
use crate::{
    error::{ErrorKind, Result},
    idempotency::{ClaimRequest, Record, RecordId, RecordStatus},
    platform::{ObjectRuntime, RpcMessage},
    rate_limit::{LimitDecision, Stage},
    time::Timestamp,
};

const MAX_WAITING_DUPLICATES: usize = 1000;

pub struct InstallObject<R> {
    runtime: R,
    /// Loaded on first use, and again after an error.
    records: RefCell<Option<RecordStore<R>>>,
    key_locks: KeyLocks,
    waiting_duplicates: WaitList<RecordId>,

    rejections: RejectionCache,
}

/// What a write finds at its key.
enum KeyState<B> {
    Free { has_old_record: bool },
    Busy { until: Timestamp },
    Resolved(WithBody<ClaimResult, B>),
}

/// A key's state, and when its record expires if that is of the same request.
type FoundKey<B> = (KeyState<B>, Option<Timestamp>);

impl<R: ObjectRuntime> InstallObject<R> {
    pub fn new(runtime: R) -> Self {
        Self {
            runtime,
            records: RefCell::default(),
            key_locks: KeyLocks::default(),
            waiting_duplicates: WaitList::default(),

            rejections: RejectionCache::default(),
        }
    }

    pub async fn handle_call(&self, message: RpcMessage<R::Bytes>) -> RpcMessage<R::Bytes> {
        self.dispatch(message).await.unwrap_or_else(encode_error)
    }

    pub async fn handle_alarm(&self) -> Result<()> {
        let name = self.runtime.object_name();
        if let Some(address) = name.as_deref().and_then(CallerAddress::from_object_name)
            && let Err(error) = self.export_migrated_install(&address).await
        {
            self.runtime.log_error(&error);
        }
        reschedule_on_error(&self.runtime, self.with_records(RecordStore::clean_up))
    }

    async fn dispatch(&self, message: RpcMessage<R::Bytes>) -> Result<RpcMessage<R::Bytes>> {
        let call = IncomingCall::parse(&message.text)?;
        match call.method {
            AdmitRequest::METHOD => {
                let (response, body) = self.admit(call.decode()?).await?;
                Ok(encode_response::<AdmitRequest, _>(response, body))
            }
            SettleClaim::METHOD => {
                self.settle(call.decode()?, message.body)?;
                Ok(encode_response::<SettleClaim, _>((), None))
            }
            GetPart::METHOD => {
                let GetPart { claim, index, offset, max_bytes } = call.decode()?;
                let (length, bytes) = self.with_records(|records| {
                    records.table().get_part(records.get_owned(&claim)?.0, index, offset, max_bytes)
                })?;
                Ok(encode_response::<GetPart, _>(length, Some(bytes)))
            }
            SyncInstall::METHOD => {
                self.export_migrated_install(&call.decode::<SyncInstall>()?.address).await?;
                self.rejections.clear();
                Ok(encode_response::<SyncInstall, _>((), None))
            }
            PutPart::METHOD => call.handle(|request| self.put_part(request, message.body)),
            RenewClaim::METHOD => call.handle(|request| self.renew_claim(request)),
            InspectRecord::METHOD => call.handle(|request| self.inspect_record(request)),
            FindRecords::METHOD => {
                call.handle(|request| self.with_records(|records| records.find_records(request)))
            }
            EraseRecords::METHOD => call.handle(|EraseRecords {}| {
                self.waiting_duplicates.notify_all();
                self.with_records(RecordStore::erase_records)
            }),
            Ping::METHOD => call.handle(|Ping {}| self.with_records(|_| Ok(()))),
            _ => Err(call.to_unknown_method_error()),
        }
    }

    /// After an error, the state in memory may not be the stored one, so it is dropped.
    #[inline(never)]
    fn with_records<T>(
        &self,
        operation: impl FnOnce(&mut RecordStore<R>) -> Result<T>,
    ) -> Result<T> {
        let mut records =
            self.records.take().map_or_else(|| RecordStore::open(&self.runtime), Ok)?;
        let output = operation(&mut records)?;
        self.records.replace(Some(records));
        Ok(output)
    }

    async fn export_migrated_install(&self, address: &CallerAddress) -> Result<()> {
        let Some(install) = self.with_records(|records| Ok(records.migrated_install().cloned()))?
        else {
            return Ok(());
        };
        let request = ImportInstall { caller: address.caller.clone(), install };
        Box::pin(rpc::call(&self.runtime, &address.to_store_object(), &request)).await?;
        self.with_records(RecordStore::clear_migrated_install)
    }

    async fn admit(&self, request: AdmitRequest) -> Result<WithBody<AdmitResponse, R::Bytes>> {
        let AdmitRequest { address, limits, claim, counted } = request;
        self.export_migrated_install(&address).await?;
        if let Some(claim) = claim {
            return self.admit_write(&address, limits, &claim, counted).await;
        }
        let decision = self.check_limits(&address, &limits).await?;
        Ok((AdmitResponse { decision, claim_result: None }, None))
    }

    async fn check_limits(
        &self,
        address: &CallerAddress,
        limits: &LimitRequest,
    ) -> Result<LimitDecision> {
        let is_waived = |decision: &LimitDecision| {
            let denial_and_expiry = decision.denial.as_ref().zip(limits.record_expires_at);
            denial_and_expiry.is_some_and(|(denial, expires_at)| denial.outlasts(expires_at))
        };
        if let Some(cached) = self.rejections.get(&self.runtime, address, &limits.checks, is_waived)
        {
            return Ok(cached);
        }
        let (object, sent_at) = (address.to_store_object(), self.runtime.now());
        let decision =
            StoreClient { runtime: &self.runtime, object: &object }.admit(limits).await?;
        if decision.denial.as_ref().is_some_and(|denial| denial.stage == Stage::Caller) {
            self.rejections.insert(address.to_key(), limits, &decision, sent_at);
        }
        Ok(decision)
    }

    /// Claims a free key. Otherwise the request is counted without its billable and waived checks,
    /// which it meets only if it later runs in place of the first.
    async fn admit_write(
        &self,
        address: &CallerAddress,
        mut limits: LimitRequest,
        claim: &ClaimRequest,
        counted: CountedChecks,
    ) -> Result<WithBody<AdmitResponse, R::Bytes>> {
        let (id, arrived_at) = (claim.key.to_id(), self.runtime.now());
        let is_leased = counted == CountedChecks::All;
        let deadline = if is_leased { Timestamp::EPOCH } else { arrived_at + claim.duplicate_wait };
        let mut decision = LimitDecision::default();
        let new_record_expires_at = arrived_at + limits.record_ttl;
        let find_key_state = || self.find_key_state(id, claim, new_record_expires_at);
        let (mut key_state, record_expires_at) = find_key_state()?;
        let is_repeat =
            counted == CountedChecks::None && !matches!(key_state, KeyState::Free { .. });
        if is_repeat {
            let checks = limits.checks.iter().filter(|check| !check.is_billable).cloned().collect();
            let request = LimitRequest { checks, record_expires_at, ..limits.clone() };
            decision = self.check_limits(address, &request).await?;
            let waived_rules = &decision.waived_rules;
            limits.checks.retain(|check| check.is_billable || waived_rules.contains(&check.name));
            if let Some(denial) = &mut decision.denial {
                // A first write also meets this stage's billable rules, which may have a longer wait.
                denial.is_cacheable &=
                    limits.checks.iter().all(|check| check.stage != denial.stage);
                return Ok((AdmitResponse { decision, claim_result: None }, None));
            }
            if matches!(key_state, KeyState::Busy { .. }) {
                (key_state, _) = find_key_state()?;
            }
        }
        let (claim_result, body) = loop {
            let now = self.runtime.now();
            match key_state {
                KeyState::Resolved(resolution) => break resolution,
                KeyState::Free { has_old_record } => {
                    let store = (!is_leased).then_some(address);
                    decision
                        .extend(self.claim_key(store, &limits, claim, id, has_old_record).await?);
                    break (ClaimResult::Claimed { wait_time: now - arrived_at }, None);
                }
                KeyState::Busy { until } => {
                    let waiters = &self.waiting_duplicates;
                    if now >= deadline || waiters.waiter_count() >= MAX_WAITING_DUPLICATES {
                        break (ClaimResult::StillRunning, None);
                    }
                    waiters.wait(&self.runtime, id, until.min(deadline) - now).await;
                    (key_state, _) = find_key_state()?;
                }
            }
        };
        if let Some(denial) = &mut decision.denial {
            // The rules that counted the repeat were not among those that rejected it.
            denial.is_cacheable &= !is_repeat;
        }
        let claim_result = decision.denial.is_none().then_some(claim_result);
        Ok((AdmitResponse { decision, claim_result }, body))
    }

    /// `new_record_expires_at` stands in for the expiry of a claim that is about to be made.
    fn find_key_state(
        &self,
        id: RecordId,
        claim: &ClaimRequest,
        new_record_expires_at: Timestamp,
    ) -> Result<FoundKey<R::Bytes>> {
        if self.key_locks.is_locked(id) {
            return Ok((KeyState::Busy { until: Timestamp::NEVER }, Some(new_record_expires_at)));
        }
        let now = self.runtime.now();
        let row = self.with_records(|records| records.get(id, &claim.key))?;
        let has_old_record = row.is_some();
        let Some((record, body)) =
            row.filter(|(record, _)| record.get_status(now) != RecordStatus::Free)
        else {
            if self.runtime.get_database_size()? >= claim.max_storage_bytes {
                return Ok((KeyState::Resolved((ClaimResult::StorageFull, None)), None));
            }
            return Ok((KeyState::Free { has_old_record }, None));
        };
        if !claim.fingerprint.matches(&record.fingerprint, claim.compares_query) {
            return Ok((KeyState::Resolved((ClaimResult::KeyReused, None)), None));
        }
        let key_state = match record.get_status(now) {
            RecordStatus::Running { until } => KeyState::Busy { until },
            RecordStatus::Completed(response)
                if claim.fingerprint.has_other_permissions(&record.fingerprint) =>
            {
                KeyState::Resolved((ClaimResult::Withheld { status: response.status }, None))
            }
            RecordStatus::Completed(response) => {
                let replay =
                    ClaimResult::Replay { owner: record.owner, response: response.clone() };
                KeyState::Resolved((replay, body))
            }
            RecordStatus::OutcomeUnknown | RecordStatus::Free => {
                KeyState::Resolved((ClaimResult::OutcomeUnknown, None))
            }
        };
        Ok((key_state, Some(record.expires_at)))
    }

    /// Claims the key if the store admits the write. The key is locked across that wait.
    /// `store` is `None` if a permit has admitted it.
    async fn claim_key(
        &self,
        store: Option<&CallerAddress>,
        limits: &LimitRequest,
        claim: &ClaimRequest,
        id: RecordId,
        has_old_record: bool,
    ) -> Result<LimitDecision> {
        let owner = limits.request_id;
        self.key_locks.lock(id, owner);
        let decision = match store {
            Some(address) => self.check_limits(address, limits).await,
            None => Ok(LimitDecision::default()),
        };

        let was_locked = self.key_locks.unlock(id, owner);
        self.waiting_duplicates.notify(&id);

        let decision = decision?;
        if !was_locked {
            return Err(
                ErrorKind::Rpc.with_message("the Worker released the claim before it was made")
            );
        }
        if decision.denial.is_some() {
            return Ok(decision);
        }
        let now = self.runtime.now();
        self.with_records(|records| {
            let old_record = if has_old_record { records.get(id, &claim.key)? } else { None };
            if old_record.is_some_and(|(record, _)| record.get_status(now) != RecordStatus::Free) {
                return Err(
                    ErrorKind::Rpc.with_message("a late response took the key during admission")
                );
            }
            let record =
                Record::new_claim(claim, owner, now + limits.claim_ttl, now + limits.record_ttl);
            records.insert_claim(id, &record, has_old_record)
        })?;
        Ok(decision)
    }

    fn settle(&self, request: SettleClaim, body: Option<R::Bytes>) -> Result<()> {
        let SettleClaim { claim, outcome } = request;

        let id = claim.key.to_id();
        self.key_locks.unlock(id, claim.owner);
        self.waiting_duplicates.notify(&id);
        self.with_records(|records| records.settle(&claim, outcome, body))
    }

    fn put_part(&self, request: PutPart, part: Option<R::Bytes>) -> Result<()> {
        let part = part.ok_or_else(|| ErrorKind::Format.with_message("PutPart has no body"))?;
        self.with_records(|records| {
            records.table().put_part(records.get_owned(&request.claim)?.0, request.index, part)
        })
    }

    fn renew_claim(&self, RenewClaim { claim, ttl, fallback }: RenewClaim) -> Result<()> {
        self.with_records(|records| {
            let (id, mut record) = records.get_owned(&claim)?;
            if record.renew(self.runtime.now() + ttl, fallback) {
                records.table().put(id, &record)?;
            }
            Ok(())
        })
    }

    fn inspect_record(
        &self,
        InspectRecord { key, edit }: InspectRecord,
    ) -> Result<Option<RecordSummary>> {
        let id = key.to_id();
        self.with_records(|records| {
            let Some((record, _)) = records.get(id, &key)? else { return Ok(None) };
            let summary = summarize_record(&record, self.runtime.now());
            let is_unknown =
                summary.as_ref().is_some_and(|found| found.phase == RecordPhase::OutcomeUnknown);
            if edit == Some(RecordEdit::Delete) || (edit.is_some() && is_unknown) {
                records.table().delete(&[id])?;
                self.waiting_duplicates.notify(&id);
            }
            Ok(summary)
        })
    }
}
