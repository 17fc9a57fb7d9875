"""Github."""

from fastapi import APIRouter

router = APIRouter(tags=["github"])
