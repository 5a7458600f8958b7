//! The `Schedules` service.

use leasehand_model::request::{ChangeSchedule, PutSchedule, RunSchedule};
use leasehand_model::{Change, Schedule};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, schedules_server::Schedules};
use tonic::{Request, Response};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::submission::request_hash;
use super::{Answer, Api, refused};

#[tonic::async_trait]
impl Schedules for Api {
    type ListSchedulesStream = Streamed<v1::ScheduleStatus>;

    async fn put_schedule(&self, request: Request<v1::PutScheduleRequest>) -> Answer<v1::ScheduleStatus> {
        let Caller { name: user, rights, .. } = Caller::of(&request)?;
        let v1::PutScheduleRequest { schedule, plan, features } = request.into_inner();
        let schedule = Schedule::from_wire(schedule)?;
        if !plan {
            self.check_uploads(&schedule.workflow, Some(&rights)).await?;
        }
        let status = *self.serve(PutSchedule { schedule, user, plan, client_features: features }).await?;
        Ok(Response::new(status.to_wire()))
    }

    async fn list_schedules(&self, request: Request<v1::ListSchedulesRequest>) -> Answer<Self::ListSchedulesStream> {
        let rights = Caller::of(&request)?.rights;
        let (leader, name) = (self.leader()?, request.into_inner().name);
        if !name.is_empty() {
            // The audit trail sees only a call's headers, and a denial inside the stream comes after those. So the
            // check is made before the stream begins.
            let status = self.ask(move |view| view.schedule(&name)).await?;
            rights.check_author("schedule", &status.schedule.name, status.owner()).map_err(refused)?;
            return self.stream(|sink| async move { sink.send(status.to_wire()).await });
        }
        let names = leader.read(|view| view.schedule_names()).await?;
        self.stream(|sink| async move {
            for name in names {
                if let Ok(status) = leader.read(move |view| view.schedule(&name)).await?
                    && rights.manages(status.owner())
                {
                    sink.send(status.to_wire()).await?;
                }
            }
            Ok(())
        })
    }

    async fn run_schedule(&self, request: Request<v1::RunScheduleRequest>) -> Answer<v1::RunScheduleResponse> {
        let (user, v1::RunScheduleRequest { name, request_id }) = (Caller::of(&request)?.name, request.into_inner());
        let request = request_hash(&user, &request_id);
        let run = match self.made_by(request).await? {
            Some(run) => run,
            None => self.serve(RunSchedule { name, user, request }).await?,
        };
        Ok(Response::new(v1::RunScheduleResponse { run: run.to_wire() }))
    }

    async fn change_schedule(&self, request: Request<v1::ChangeScheduleRequest>) -> Answer<v1::ChangeScheduleResponse> {
        let user = Caller::of(&request)?.name;
        let v1::ChangeScheduleRequest { name, change } = request.into_inner();
        let change = Change::from_wire(change)?;
        self.serve(ChangeSchedule { name, change, user }).await?;
        Ok(Response::new(v1::ChangeScheduleResponse {}))
    }
}
