//! Each store's usage in one month, as pages of JSON or as one CSV file.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use serde::Serialize;

use super::{
    context::{AdminContext, to_json_response},
    csv::quote_text,
    directory::read_page,
};
use crate::{
    body::BodyWriter,
    collections::CollectByInsertion,
    config::LimitPolicy,
    durable_objects::{
        admin_messages::{ListMeteredRules, ListUsage},
        rpc,
    },
    error::Result,
    gateway_error::GatewayError,
    http::{Headers, StatusCode},
    identity::Id,
    platform::{Bytes, ObjectAddress, Response, WorkerRuntime},
    rate_limit::RuleSource,
    rejection::Rejection,
    storage::{PageRequest, StoreUsage, UsageTotals},
    time::Timestamp,
};

const CSV_PAGE_SIZE: u64 = 2000;

#[derive(Serialize)]
struct UsagePage {
    month: String,
    stores: Vec<UsageRow>,
    cursor: Option<String>,
}

#[derive(Serialize)]
struct UsageRow {
    id: String,
    /// Forwarded requests.
    requests: u64,
    /// By rule.
    costs: UsageTotals,
}

impl UsageRow {
    /// `request_rule` is the budget whose total is the forwarded requests.
    fn new(StoreUsage { store_id, mut totals }: StoreUsage, request_rule: &str) -> Self {
        Self {
            id: Id::decode(&store_id),
            requests: totals.remove(request_rule).unwrap_or(0),
            costs: totals,
        }
    }
}

fn get_request_rule(policy: &LimitPolicy) -> &str {
    let rule = policy.rules.iter().find(|rule| rule.is_metered && rule.source != RuleSource::Named);
    rule.map_or("", |rule| &rule.name)
}

pub async fn export_usage<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
) -> Result<Response<R>, GatewayError> {
    context.query.ensure_only(&["month", "format", "limit", "cursor"])?;
    let month = context
        .query
        .get("month")
        .map_or_else(|| context.runtime.now().to_year_month(), str::to_owned);
    if Timestamp::parse_rfc3339(&format!("{month}-01T00:00:00Z")).is_none() {
        return Err(
            Rejection::BadRequest("month must be a year and a month, like 2027-03".into()).into()
        );
    }
    let accepts_csv =
        context.headers.get("accept").is_some_and(|accept| accept.starts_with("text/csv"));
    match context.query.get("format").unwrap_or(if accepts_csv { "csv" } else { "json" }) {
        "csv" => Ok(start_csv(context, month).await?),
        "json" => {
            let (usages, cursor) =
                read_page(context, |page| ListUsage { month: month.clone(), page }).await?;
            let stores = usages
                .into_iter()
                .map(|usage| UsageRow::new(usage, get_request_rule(context.limits)));
            Ok(to_json_response(&UsagePage { month, stores: stores.collect(), cursor }))
        }
        _ => Err(Rejection::BadRequest("format must be json or csv".into()).into()),
    }
}

/// The file is never paginated, since a part of it could be taken for the whole. It streams, and a
/// failure truncates it visibly.
async fn start_csv<R: WorkerRuntime>(
    context: &AdminContext<'_, R>,
    month: String,
) -> Result<Response<R>> {
    let (runtime, request_rule) =
        (context.runtime.clone(), get_request_rule(context.limits).to_owned());
    let shards = ObjectAddress::for_all_directory_shards(&context.limits.placement);
    let request = ListMeteredRules {
        month: month.clone(),
        page: PageRequest { after: String::new(), limit: CSV_PAGE_SIZE },
    };
    let names =
        try_join_all(shards.iter().map(|shard| rpc::call(&runtime, shard, &request))).await?;
    let cost_rules = names
        .into_iter()
        .flatten()
        .map(|(name, ())| name)
        .filter(|name| *name != request_rule)
        .collect_by_insertion();

    let mut headers = Headers::default();
    headers.append("Content-Type", "text/csv; charset=utf-8");
    headers
        .append("Content-Disposition", format_args!("attachment; filename=\"usage-{month}.csv\""));
    let (body, mut writer) =
        BodyWriter::create(&runtime, None, context.gateway.config.policy.timing.origin_timeout)?;
    let export = CsvExport { month, request_rule, cost_rules, shards };
    context.runtime.spawn(async move {
        let result = export.write_rows(&runtime, &mut writer).await;
        writer.finish(result.inspect_err(|error| runtime.log_error(error)).is_ok());
    });
    Ok(Response { status: StatusCode::OK, headers, body })
}

struct CsvExport {
    month: String,
    request_rule: String,
    cost_rules: BTreeSet<String>,
    shards: Vec<ObjectAddress>,
}

impl CsvExport {
    async fn write_rows<R: WorkerRuntime>(
        &self,
        runtime: &R,
        writer: &mut BodyWriter<R>,
    ) -> Result<()> {
        let cost_columns: String =
            self.cost_rules.iter().map(|rule| format!(",cost_{rule}")).collect();
        writer
            .write(Bytes::from_slice(format!("month,store,requests{cost_columns}\r\n").as_bytes()))
            .await?;
        for shard in &self.shards {
            let mut after = String::new();
            loop {
                let request = ListUsage {
                    month: self.month.clone(),
                    page: PageRequest { after, limit: CSV_PAGE_SIZE },
                };
                let (page, _) = rpc::call_with_retry(runtime, shard, &request, None).await?;
                let Some((last_key, _)) = page.last() else { break };
                after = last_key.clone();
                let lines: String =
                    page.into_iter().map(|(_, usage)| self.format_row(usage)).collect();
                writer.write(Bytes::from_slice(lines.as_bytes())).await?;
            }
        }
        Ok(())
    }

    fn format_row(&self, usage: StoreUsage) -> String {
        let UsageRow { id, requests, costs } = UsageRow::new(usage, &self.request_rule);
        let costs: String = self
            .cost_rules
            .iter()
            .map(|rule| format!(",{}", costs.get(rule).unwrap_or(&0)))
            .collect();
        format!("{},{},{requests}{costs}\r\n", self.month, quote_text(&id))
    }
}
