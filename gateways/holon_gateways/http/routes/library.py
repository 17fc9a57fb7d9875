"""Library."""

from fastapi import APIRouter

router = APIRouter(tags=["library"])
