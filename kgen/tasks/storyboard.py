"""`animate`, extended to a storyboard: a recipe with generated scenes or video files.

A storyboard's plan is not sent to the engine. The runtime executes the plan of each of its shots.
"""

from collections.abc import Iterator
from typing import Any

from kgen.recipes.animation import AnimationJob
from kgen.tasks.animate import AnimateTask
from kgen.tasks.base import ExecutionPlan, LoadedModels, PlanOptions, VideoSegment
from kgen.tasks.events import EventCallback, ImageGenerated, ResumeCheckpoint
from kgen.tasks.storyboard_planning import plan_storyboard
from kgen.tasks.storyboard_shots import StoryboardShot

type Plan = ExecutionPlan[AnimationJob]


class StoryboardTask(AnimateTask):
    def create_plan(self, job: AnimationJob, options: PlanOptions, on_event: EventCallback) -> Plan:
        if job.is_storyboard:
            return plan_storyboard(job, options, on_event)
        return super().create_plan(job, options, on_event)

    def execute_plan(
        self, plan: Plan, loaded_models: LoadedModels, on_event: EventCallback
    ) -> None:
        if not plan.job.is_storyboard:
            super().execute_plan(plan, loaded_models, on_event)
            return
        # The runtime sends a video file's frames here, for the engine's content filter.
        for index, image in enumerate(plan.input_frames):
            on_event(ImageGenerated(index, image))

    def resume_plan(self, plan: Plan, checkpoint: ResumeCheckpoint) -> Plan:
        """A storyboard's checkpoint is empty, and its recipe may since have become a plain one."""
        if plan.job.is_storyboard or checkpoint.frame_count or checkpoint.state:
            return super().resume_plan(plan, checkpoint)
        return plan

    def _describe_shot(self, plan: Plan, shot: StoryboardShot) -> Iterator[dict[str, Any]]:
        """Yield a row for each frame of `shot`, with its scene counted from 1 within the shot."""
        if shot.plan and not shot.is_generated:
            yield from super().describe_frames(shot.plan)
            return
        if shot.plan:
            values = {key: getattr(shot.plan.job, key) for key in ("task", "model", "seed")}
            values |= shot.plan.prompts[0]._asdict()
        else:
            values = {"video": str(plan.job.scenes[shot.scene_indices.start].video)}
        for _ in shot.frames:
            yield {"frame": 0, "time": 0, "scene": 1} | values

    def describe_frames(self, plan: Plan) -> Iterator[dict[str, Any]]:
        if not plan.job.is_storyboard:
            yield from super().describe_frames(plan)
            return
        for shot in plan.inputs["shots"]:
            for index, row in zip(shot.frames, self._describe_shot(plan, shot), strict=False):
                if index in plan.inputs["frames"]:
                    dissolve = {"dissolve": round(shot.get_dissolve_weight(index), 6)}
                    yield (
                        row
                        | dissolve
                        | {
                            "frame": index,
                            "time": round(index / plan.job.fps, 6),
                            "scene": shot.scene_indices.start + row["scene"],
                        }
                    )

    def get_frame_cache_keys(self, plan: Plan) -> Iterator[object]:
        return iter(()) if plan.job.is_storyboard else super().get_frame_cache_keys(plan)

    def get_segments(self, plan: Plan) -> list[VideoSegment]:
        if plan.job.is_storyboard:
            return [VideoSegment(shot.frames, not shot.continues) for shot in plan.inputs["shots"]]
        return super().get_segments(plan)


TASK = StoryboardTask()
