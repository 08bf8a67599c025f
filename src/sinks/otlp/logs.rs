//! One log record for each request. Its body is the request's line of the request log, so that `report` can read it back.

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value::Value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;

use super::attributes::{attributes, nanos, scope};
use record::Record;

pub fn export(resource: Resource, log_records: Vec<LogRecord>) -> ExportLogsServiceRequest {
    let scope_logs = vec![ScopeLogs { scope: Some(scope()), log_records, ..ScopeLogs::default() }];
    let ours = ResourceLogs { resource: Some(resource), scope_logs, ..ResourceLogs::default() };
    ExportLogsServiceRequest { resource_logs: vec![ours] }
}

/// It has few attributes, since log stores index them and limit their number.
pub fn log_record(record: &Record) -> LogRecord {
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
