//! One log record for each request. Its body is the request's line of the request log, so that `report` can read it back.

use std::sync::Arc;

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value::Value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;

use super::attributes::{attributes, nanos, scope};
use proxy::runtime::threads::breathe;
use record::Record;

pub fn export(resource: Resource, records: Vec<Arc<Record>>) -> ExportLogsServiceRequest {
    let log_records = records.iter().inspect(|_| breathe()).map(|it| log_record(it)).collect();
    let scope_logs = vec![ScopeLogs { scope: Some(scope()), log_records, ..ScopeLogs::default() }];
    let ours = ResourceLogs { resource: Some(resource), scope_logs, ..ResourceLogs::default() };
    ExportLogsServiceRequest { resource_logs: vec![ours] }
}

/// It has few attributes, since log stores index them and limit their number.
fn log_record(record: &Record) -> LogRecord {
    LogRecord {
        time_unix_nano: nanos(record.ended()),
        severity_number: SeverityNumber::Info.into(),
        event_name: "tokenclock.request".into(),
        body: Some(AnyValue { value: serde_json::to_string(record).ok().map(Value::StringValue) }),
        attributes: attributes([
            ("gen_ai.request.model", record.model.clone().into()),
            ("tokenclock.outcome", record.outcome.name().into()),
        ]),
        ..LogRecord::default()
    }
}
